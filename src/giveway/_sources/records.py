"""This module describes a history of jobs and a fleet, whatever they were read from.

No policy has been applied to these yet, and the jobs have not been fitted to any nodes.
"""

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from giveway._model.doubts import Doubt
from giveway._model.job import Checkpointing
from giveway._model.resources import Node, Topology
from giveway._model.use import Stretch
from giveway._protocol.errors import UserError
from giveway._sources.files.skipped_rows import SkippedRows

# Reasons to skip a job, which reports print after "because".
NO_GPU = "it asked for no GPU"
NEVER_STARTED = "it never started, so its length is unknown"
ONLY_SHARDS = "it had shards of a GPU, whose size is not known"
END_UNKNOWN = "it has ended, but does not say when"
LISTED_TWICE = "it is listed again"
STEP = "it is a step, which repeats its job's GPUs"
NOT_SEEN_RUNNING = "it ended before the period, or between two scrapes"

FINAL_STATE = re.compile(
    "(?i)complete|done|finished|succe|pass|ended|exit|fail|error|crash|cancel|kill|abort|stopped|"
    "terminated|time.?out|timed.?out|deadline|oom|out.of.mem|(node|boot).fail|preempted|evicted|"
    "requeued"
)
"""This matches the start of what schedulers call the state of a run that is over."""
_MUCH_WORK = 0.05
"""Work that a reader is unsure of matters if it is this fraction of the history's."""


class RecordedRequest(NamedTuple):
    """This is what a past job asked for, in all, as its history states it."""

    gpus: float
    """A number below 1 is a share of one GPU."""
    cpus: float = 0
    memory: float = 0
    """In MiB."""
    models: tuple[str, ...] = ()
    nodes: int = 0
    """How many nodes it ran on. If that is unknown, a replay uses as few as it can."""
    topology: Topology | None = None
    pods: "tuple[RecordedRequest, ...]" = ()
    """What each pod asked for, if the job was a gang of pods."""


class JobMetadata(NamedTuple):
    """This says who owned a past job, and how it was labelled."""

    team: str
    """On Kubernetes, this is the namespace."""
    user: str
    tier: str = ""
    classes: tuple[str, ...] = ()
    """Its QOS, partition or PriorityClass, which a policy may map to a tier."""
    checkpointing: Checkpointing | None = None
    queue: str | None = None
    """On Kubernetes, the team that it asked for, or "" if it named none. Elsewhere, None."""
    priority: int | None = None
    """The value of its PriorityClass."""
    preemptible: bool = True
    """False if it cannot be stopped and started again, as a server or a notebook cannot."""
    serving: bool = False
    """Whether it is a service, and not an interactive one. A policy spares those when idle."""


class MeasuredUse(NamedTuple):
    """This is how busy a past job's GPUs were, in seconds of its own running time."""

    stretches: Sequence[Stretch]
    """In order, and with none for the time that was not measured."""
    step: float = 0
    """The length of the spans that were read. So much before its end may be unmeasured."""
    reclaims: int = 0
    """How many times it was really reclaimed."""
    ends_in_reclaim: bool = False
    """Whether one of those ended it, so that its duration is not that of all its work."""

    @classmethod
    def of(
        cls,
        stretches: Sequence[Stretch],
        *,
        step: float = 0,
        reclaims: int = 0,
        ends_in_reclaim: bool = False,
    ) -> "MeasuredUse | None":
        """Return None if nothing was measured."""
        return cls(tuple(stretches), step, reclaims, ends_in_reclaim) if stretches else None


class HistoryRecord(Struct, gc=False):
    """A record is one past job. Times are in seconds, on the history's clock."""

    id: str
    line: int
    """Its line in the file, or 0 if the format has no lines to name."""
    metadata: JobMetadata
    request: RecordedRequest
    submit: float
    duration: float
    """How long it runs if nothing interrupts it."""
    start: float | None = None
    """When it really started, if that is known."""
    preemptions: int = 0
    """How many times it was really preempted."""
    redone: float = 0
    """The seconds of work that it really had to do again."""
    spans: tuple[tuple[float, float], ...] = ()
    """If it had several runs, when each began and ended, in seconds after `start`."""
    time_limit: float | None = None
    deadline: float | None = None
    """On the clock of `submit`. Only a job with a time limit has one."""
    escalate_to: str | None = None
    """The tier to which it may be promoted, to meet its deadline."""
    use: MeasuredUse | None = None
    gpu_memory: float = 0
    """The MiB that it needs on each of its GPUs, or 0 if that is not known."""

    @property
    def work_past_limit(self) -> float:
        """The seconds of its duration that do not fit in one run."""
        return max(0, self.duration - self.time_limit) if self.time_limit else 0

    def extend_limit_to_duration(self) -> None:
        """Note that its scheduler let it run this long, so that a replay does not cut it short.

        A job that is stopped at its limit takes a little longer to go, and a limit may be waived.
        """
        if self.work_past_limit:
            self.time_limit = self.duration


class FleetSpec(NamedTuple):
    """A FleetSpec is the nodes that a history is replayed on."""

    nodes: list[Node]
    owners: dict[str, str]
    """The team that owns a node, by the node's name. Most nodes have none."""
    notes: list[str]
    """What the user should know about how it was read."""
    doubts: tuple[Doubt, ...] = ()

    @property
    def gpus(self) -> int:
        return sum(len(node.devices) for node in self.nodes)

    @property
    def models(self) -> set[str]:
        return {device.model for node in self.nodes for device in node.devices}


class History:
    """A History is a list of past jobs. A reader adds the records, and then calls `finish`."""

    source: str
    """The file, ledger or address that it was read from."""
    format: str
    records: list[HistoryRecord]
    """Once finished, these are in order of submission."""
    skipped: SkippedRows
    assumptions: list[str]
    """What the reader had to take for granted, in sentences for the report."""
    notes: list[str]
    """What looked wrong, or was not used."""
    doubts: list[Doubt]
    """What the source lacks that a replay's figures depend on."""
    fleet: FleetSpec | None
    """The nodes, if the source lists them too."""
    fleet_source: str | None
    """The value of --nodes, if `fleet` has been read from that already. A pipe is read once."""
    mean_gpus: float | None
    """The real fleet's mean size, if the source shows how that changed."""
    origin: float | None
    """The Unix time of second 0, if the source has dates."""
    knows_preemptions: bool
    knows_redone: bool
    is_excerpt: bool
    """Whether it lacks the jobs that ended before some moment, as an export does."""

    def __init__(self, source: str, format: str) -> None:
        self.source = source
        self.format = format
        self.records = []
        self.skipped = SkippedRows()
        self.assumptions = []
        self.notes = []
        self.doubts = []
        self.fleet = None
        self.fleet_source = None
        self.mean_gpus = None
        self.origin = None
        self.knows_preemptions = False
        self.knows_redone = False
        self.is_excerpt = True
        self._index_by_id: dict[str, int] = {}
        self._interned: dict[Any, Any] = {}

    @property
    def has_starts(self) -> bool:
        return all(record.start is not None for record in self.records)

    @property
    def gpu_seconds(self) -> float:
        return sum(record.request.gpus * record.duration for record in self.records)

    def doubt_if_much(self, gpu_seconds: float, doubt: Doubt) -> None:
        """Add a doubt about some work, unless that is little beside the records' own."""
        if gpu_seconds > self.gpu_seconds * _MUCH_WORK:
            self.doubts.append(doubt)

    def extend_limits_to_durations(self) -> None:
        """Make sure that no job times out in a replay, since each really ran for its duration."""
        limited = [record for record in self.records if record.time_limit]
        for record in limited:
            record.extend_limit_to_duration()
        if limited:
            self.assumptions.append(
                "A job has the time limit that it had, or its duration if it really ran longer."
            )

    def get(self, job_id: str) -> HistoryRecord | None:
        """Return the record with an id. This works only until `finish`."""
        return self.records[self._index_by_id[job_id]] if job_id in self._index_by_id else None

    def add(self, record: HistoryRecord, *, may_repeat: bool = False) -> None:
        """Add a record, under another id if its own is taken, since clusters reuse ids.

        Exports that overlap list one run twice. With `may_repeat`, only the longer is kept.
        """
        # One shared copy of equal values saves memory over a million records.
        record.metadata = self._interned.setdefault(record.metadata, record.metadata)
        record.request = self._interned.setdefault(record.request, record.request)
        index = len(self.records)
        if self._index_by_id.setdefault(record.id, index) == index:
            self.records.append(record)
            return
        for job_id in self._candidate_ids(record):
            other = self.get(job_id)
            if other is None:
                record.id = job_id
                self._index_by_id[job_id] = len(self.records)
                self.records.append(record)
                return
            if may_repeat and (other.submit, other.start) == (record.submit, record.start):
                self.skipped.add(LISTED_TWICE, record.line or job_id)
                if record.duration >= other.duration:
                    record.id = job_id
                    self.records[self._index_by_id[job_id]] = record
                return

    def finish(self, *, is_dated: bool, advice_if_empty: str) -> "History":
        """Sort the records. If they have dates, start the clock at the first submission."""
        self._index_by_id = {}
        self._interned = {}
        if not self.records:
            skipped = f" Left out: {self.skipped}." if self.skipped.all() else ""
            raise UserError(
                f"{self.source}: there are no jobs to replay.{skipped} {advice_if_empty}"
            )
        self.records.sort(key=operator.attrgetter("submit"))
        self.origin = self.records[0].submit if is_dated else None
        offset = self.origin or 0
        for record in self.records:
            record.submit -= offset
            if record.deadline is not None:
                record.deadline -= offset
            if record.start is not None:
                record.start -= offset
                # Clocks go back, and differ between machines.
                if record.start < record.submit:
                    record.start = record.submit
        return self

    def _candidate_ids(self, record: HistoryRecord) -> Iterator[str]:
        yield record.id
        yield f"{record.id}@{record.submit:.0f}"
        for number in itertools.count(len(self.records)):
            yield f"{record.id}#{number}"
