"""Each of sacct's formats is read into Allocations, and this module makes a history of those."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from giveway._model.doubts import GAIN_AND_SIZING, SIZING, Doubt, DoubtKind
from giveway._protocol.errors import UserError
from giveway._protocol.units import LONGEST_DURATION, count_of
from giveway._slurm.tres import Tres
from giveway._sources.records import (
    END_UNKNOWN,
    FINAL_STATE,
    NEVER_STARTED,
    NO_GPU,
    ONLY_SHARDS,
    History,
    HistoryRecord,
    JobMetadata,
    RecordedRequest,
)

SACCT_COMMAND = (
    "SLURM_TIME_FORMAT=%s sacct -a -X -D -P -S now-30days -o JobID,JobIDRaw,User,Account,Partition,"
    "QOS,State,Submit,Eligible,Start,End,ElapsedRaw,Timelimit,ReqTRES,AllocTRES,NodeList"
)
HOW_TO_EXPORT = f"Export it with: {SACCT_COMMAND}"
IF_NO_GPUS = "Slurm records GPUs only if AccountingStorageTRES in slurm.conf has gres/gpu."
RUNAWAY_AFTER = 86400
"""A job that seems to run this long past its time limit is a record that Slurm never closed."""
_RUNAWAYS = Doubt(
    DoubtKind.ENDS_UNKNOWN,
    SIZING,
    "Much work was cut from jobs that seem to run far past their time limits, so the replay cannot "
    "show that any GPU is spare. Fix their records, or remove their rows.",
)
_SEVERAL_CLUSTERS = Doubt(
    DoubtKind.OTHER_FLEET,
    GAIN_AND_SIZING,
    "The jobs ran on several clusters, so a gain or a saving may come from joining those, and not "
    "from the policy. Export one cluster, with sacct's -M.",
)
_INTERRUPTED_STATES = ("REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING")


class Allocation(Struct, gc=False):
    """An allocation is one run of a job with GPUs. A requeued job has several."""

    id: str
    line: int
    cluster: str
    metadata: JobMetadata
    state: str
    submit: float
    eligible: float
    start: float
    elapsed: float | None
    """None if only its start is known."""
    has_ended: bool
    time_limit: float | None
    request: RecordedRequest


def request_of(tres: Tres) -> RecordedRequest:
    return RecordedRequest(tres.gpus, tres.cpus, tres.memory, tres.models, tres.nodes)


def why_skipped(tres: Tres | None) -> str:
    if tres is None or tres.gpus:
        return NEVER_STARTED
    return ONLY_SHARDS if tres.has_shards else NO_GPU


def count_array_tasks(ranges: str) -> int:
    """Return how many pending tasks one row of an array stands for, as in `5-99%10`."""
    spans = re.findall(r"(?:^|,)([0-9]{1,9})(?:-([0-9]{1,9}))?(?::([1-9][0-9]{0,8}))?", ranges)
    counts = (
        len(range(int(first), int(last or first) + 1, int(step or 1)))
        for first, last, step in spans
    )
    return sum(counts) or 1


def metadata_of(account: str, user: str, qos: str, partition: str) -> JobMetadata:
    team = account or user or "default"
    return JobMetadata(team, user or team, classes=tuple(filter(None, (qos, partition))))


def build_history(
    history: History, allocations: Iterable[Allocation], *, has_eligible: bool
) -> History:
    """Add a record for each allocation, and say what had to be assumed."""
    clusters: dict[str, int] = {}
    unfinished: list[tuple[HistoryRecord, Allocation]] = []
    latest = 0.0
    held = 0
    interrupted = 0
    has_heterogeneous_jobs = False
    for run in allocations:
        if run.elapsed is None and (run.has_ended or FINAL_STATE.match(run.state)):
            history.skipped.add(END_UNKNOWN, run.line or f"job {run.id}")
            continue
        arrival = run.submit
        if run.eligible > arrival and run.start > arrival:
            arrival = min(run.eligible, run.start)
            held += 1
        record = HistoryRecord(
            run.id, run.line, run.metadata, run.request, arrival, run.elapsed or 0, run.start
        )
        if record.duration > LONGEST_DURATION:
            raise UserError(
                f"{history.source}: job {run.id} ran for more than 100 years. Remove it."
            )
        record.time_limit = run.time_limit
        if run.state == "PREEMPTED":
            record.preemptions = 1
        if clusters.setdefault(run.cluster, len(clusters)) > 0:
            # Only the first cluster's jobs keep their bare ids.
            record.id = f"{run.cluster}/{run.id}"
        history.add(record, may_repeat=True)

        if run.start + record.duration > latest:
            latest = run.start + record.duration
        if not run.has_ended:
            unfinished.append((record, run))
        if run.state in _INTERRUPTED_STATES:
            interrupted += 1
        if "+" in run.id:
            has_heterogeneous_jobs = True
        if run.state:
            history.knows_preemptions = True

    _end_unfinished(history, unfinished, latest)
    history.extend_limits_to_durations()
    history.assumptions += _assumptions(
        held=held,
        interrupted=interrupted,
        has_eligible=has_eligible,
        has_heterogeneous_jobs=has_heterogeneous_jobs,
    )
    if len(clusters) > 1:
        history.notes.append("the jobs come from several clusters, and are replayed on one.")
        history.doubts.append(_SEVERAL_CLUSTERS)
    return history.finish(is_dated=True, advice_if_empty=IF_NO_GPUS)


def _assumptions(
    *, held: int, interrupted: int, has_eligible: bool, has_heterogeneous_jobs: bool
) -> Iterator[str]:
    if held:
        yield (
            "Time spent on a hold, a dependency or an array's throttle does not count as waiting. "
            f"For {count_of(held, 'job')}, the replay uses the eligible time as the arrival."
        )
    if not has_eligible:
        yield "With no column Eligible, time spent on a hold or a dependency counts as a real wait."
    if interrupted:
        yield (
            f"{count_of(interrupted, 'run')} ended in a requeue, a preemption or a failed node. "
            "Each run is replayed as a job of its own, so the work that they lost is replayed too."
        )
    if has_heterogeneous_jobs:
        yield "The components of a heterogeneous job are replayed as separate jobs."
    yield (
        "A job may use any node with the GPU model that it had. Partitions, reservations, "
        "features and limits per user are not replayed."
    )


def _end_unfinished(
    history: History, unfinished: list[tuple[HistoryRecord, Allocation]], latest: float
) -> None:
    """End the jobs that were still running at `latest`, the last time in the export.

    A record that Slurm never closed would hold its GPUs for years, so it ends at its time limit.
    """
    running = 0
    runaways = []
    gpu_hours_cut = 0.0
    for record, run in unfinished:
        if history.get(record.id) is not record:
            continue  # An overlapping export has a longer record of the same run.
        record.duration = latest - run.start if run.elapsed is None else run.elapsed
        if run.time_limit and record.duration > run.time_limit + RUNAWAY_AFTER:
            runaways.append(record.id)
            gpu_hours_cut += (record.duration - run.time_limit) * record.request.gpus / 3600
            record.duration = run.time_limit
        else:
            running += 1
    if running:
        history.assumptions.append(
            f"Jobs that were still running at the export ({running:,}) are taken to end then."
        )
    if runaways:
        history.notes.append(
            f"Slurm shows {count_of(len(runaways), 'job')}, such as job {runaways[0]}, as running "
            f"for days past the time limit. Cutting each to its limit removed {gpu_hours_cut:,.0f} "
            "GPU-hours. 'sacctmgr show runawayjobs' fixes such records."
        )
        history.doubt_if_much(gpu_hours_cut * 3600, _RUNAWAYS)
