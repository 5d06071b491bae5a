"""This module builds a Fleet from what is known of a Slurm cluster."""

import bisect
from collections import Counter
from collections.abc import Iterator

from giveway._audit.fleet import (
    Allocation,
    Fleet,
    Past,
    PastRun,
    RunningJob,
    SlurmFleet,
    WaitingJob,
    is_snapshot,
)
from giveway._audit.readers.telemetry_doubts import doubts_about_telemetry
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._policy.schema import Policy
from giveway._policy.slurm import team_of_job
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of
from giveway._slurm.jobs import Job
from giveway._slurm.nodes import Node
from giveway._slurm.runs import Run
from giveway._sources.slurm.gpus import counts_of_job, size_of, sizes_of
from giveway._sources.slurm.nodes import SINFO_COMMAND, ListedNodes
from giveway._sources.slurm.runs import Accounts, period_of
from giveway._sources.slurm.state import SlurmState
from giveway._sources.telemetry.attribution import SpanUsage
from giveway._sources.telemetry.series import Telemetry
from giveway._sources.telemetry.slurm_jobs import JobGpus, SlurmAttribution

# A doubt is wrapped as it is printed, which would break a long command.
_HOW_TO_SAVE = "docs/slurm/audit.md has the command that saves what is needed."


def fleet_of_slurm(
    state: SlurmState,
    policy: Policy,
    telemetry: Telemetry | None,
    *,
    title: str,
    window: float | None,
) -> Fleet:
    """With no `window`, the past period covers all the runs."""
    if state.queue and not state.nodes:
        raise UserError(f"{title}: the nodes are missing. Save them too, with: {SINFO_COMMAND}")
    reader = _SlurmReader(state, policy, telemetry)
    fleet = reader.read(title, window)
    if state.nodes and not fleet.gpus:
        raise UserError(
            f"{title}: none of its nodes has a GPU among its generic resources. Check Gres and "
            "GresTypes in slurm.conf."
        )
    return fleet


def _exists(node: Node) -> bool:
    """A node that is yet to come, or a cloud's that is off, costs nothing."""
    return "future" not in node.states and not {"cloud", "powered_down"} <= node.states


class _SlurmReader:
    """This turns Slurm's jobs into running and waiting ones, and its accounts into past runs."""

    def __init__(self, state: SlurmState, policy: Policy, telemetry: Telemetry | None) -> None:
        self._state = state
        self._policy = policy
        self._telemetry = telemetry
        self._listed = state.nodes or ListedNodes([])
        self._nodes = {node.name: node for node in self._listed.nodes if node.gpus}
        self._jobs = state.queue.jobs if state.queue else []
        # Slurm has taken back the GPUs of a job that is completing, though its nodes are not free.
        self._running = [
            job
            for job in self._jobs
            if job.is_running and job.tres.gpus and job.state != "COMPLETING"
        ]
        sizes = {name: sum(node.gpus.values()) for name, node in self._nodes.items()}
        self._attribution = SlurmAttribution(telemetry or Telemetry([]), sizes)
        spans = self._attribution.spans
        has_zone = state.accounts and not state.accounts.has_local_times
        self._past_spans = spans if has_zone and not is_snapshot(spans) else []

    def read(self, title: str, window: float | None) -> Fleet:
        state = self._state
        nodes = list(filter(_exists, self._nodes.values()))
        waiting = [
            WaitingJob(job, self._team_of(job))
            for job in self._jobs
            if job.is_pending and job.tres.gpus
        ]
        return Fleet(
            title=title,
            at=state.at,
            gpus=dict(sum((sizes_of(node.gpus) for node in nodes), Counter[str]())),
            running=list(map(self._running_job, self._running)),
            spans=self._attribution.spans,
            notes=list(self._notes()),
            doubts=[*self._doubts(), *doubts_about_telemetry(self._telemetry)],
            slurm=SlurmFleet(
                nodes, self._listed.of_unknown_use, self._running, waiting, self._past(window)
            ),
        )

    def _team_of(self, job: Job | Run) -> str:
        return team_of_job(self._policy, job.account, job.user)

    def _running_job(self, job: Job) -> RunningJob:
        counts = counts_of_job(job.tres, job.nodelist, self._nodes)
        started_at = job.start or self._state.at
        indexes = self._state.indexes.get(job.raw_id, {})
        gpus = JobGpus({job.id, job.raw_id}, job.nodes, job.tres.gpus, indexes)
        since = 0 if is_snapshot(self._attribution.spans) else started_at
        is_stopped = job.state in ("SUSPENDED", "STOPPED")
        return RunningJob(
            id=job.id,
            team=self._team_of(job),
            started_at=started_at,
            allocations=[
                Allocation(model, count, count * size_of(model)) for model, count in counts.items()
            ],
            usage=self._attribution.usage_of_job(gpus, since),
            not_running_reason=f"It is {job.state.lower()}" if is_stopped else None,
        )

    def _past(self, window: float | None) -> Past | None:
        if not self._state.accounts:
            return None
        runs = self._state.accounts.runs
        until = self._state.at
        since = until - window if window else self._state.first_start
        past_runs = []
        for run in runs:
            start, end = period_of(run)
            start, end = max(start, since), min(end, until)
            if end >= start:
                gpus = sizes_of(counts_of_job(run.tres, run.nodelist, self._nodes))
                usage = self._usage_of(run, start, end)
                past_runs.append(PastRun(run, self._team_of(run), gpus, end - start, usage))
        return Past(since, until, past_runs)

    def _usage_of(self, run: Run, start: float, end: float) -> list[tuple[float, SpanUsage | None]]:
        """Return a run's usage in the spans that lie wholly within it. The others are shared."""
        spans = self._past_spans
        first = bisect.bisect_left(spans, start, key=lambda span: span[0])
        within = range(first, bisect.bisect_right(spans, end, key=lambda span: span[1]))
        if not within:
            return []
        # A job that was requeued may have had other GPUs in its earlier runs.
        indexes = self._state.indexes.get(run.raw_id, {}) if run.end is None else {}
        gpus = JobGpus({run.id, run.raw_id}, run.nodes, run.tres.gpus, indexes)
        usages = self._attribution.usage_in_spans(gpus, within)
        lengths = (spans[span][1] - spans[span][0] for span in within)
        return list(zip(lengths, usages, strict=True))

    def _notes(self) -> Iterator[str]:
        state = self._state
        yield from self._listed.notes
        yield from state.queue.notes if state.queue else ()
        yield from state.accounts.notes if state.accounts else ()
        runs = state.accounts.runs if state.accounts else []
        if runs and not any(run.time_limit for run in runs):
            yield "no past run is listed with a time limit, so none is found too long."
        if absent := sum(not _exists(node) for node in self._nodes.values()):
            nodes = count_of(absent, "node")
            yield f"left out {nodes} that Slurm lists as future, or as off in a cloud."
        if self._telemetry:
            yield from self._telemetry.all_warnings()
        if state.nodes:
            yield from self._attribution.warnings()

    def _doubts(self) -> Iterator[Doubt]:
        for text in self._what_is_unlisted():
            yield Doubt(DoubtKind.UNLISTED, [Figure.HELD, Figure.WASTE], text)
        for text in self._what_the_past_lacks():
            yield Doubt(DoubtKind.JOBS_MISSING, [Figure.PAST], text)

    def _what_is_unlisted(self) -> Iterator[str]:
        state = self._state
        if not state.nodes:
            yield f"No nodes are listed. {_HOW_TO_SAVE}"
        if not state.queue:
            yield f"No running or waiting jobs are listed. {_HOW_TO_SAVE}"
        if state.hidden_jobs:
            yield state.hidden_jobs
        unknown = self._listed.of_unknown_use
        if unknown:
            yield (
                f"The list does not say what is in use on {count_of(len(unknown), 'node')}, so "
                f"waiting jobs are not tried there. {_HOW_TO_SAVE}"
            )
        used = sum(sum(node.gpus_used.values()) for node in self._nodes.values())
        unseen = used - sum(job.tres.gpus for job in self._jobs if job.is_running)
        if state.queue and unseen > 0:
            yield (
                f"The nodes have {count_of(unseen, 'more GPU')} in use than the listed jobs hold. "
                "PrivateData may hide jobs from you, or jobs changed between the two commands."
            )
        if shards := [job.id for job in self._jobs if job.is_running and job.tres.has_shards]:
            yield (
                f"Shards of a GPU are held by {count_of(len(shards), 'job')}, such as {shards[0]}. "
                "These jobs are left out, and their GPUs may look free."
            )

    def _what_the_past_lacks(self) -> Iterator[str]:
        state = self._state
        if state.accounts:
            yield from state.accounts.gaps
            yield from self._what_runs_lack(state.accounts)
        else:
            cause = state.why_no_accounts or f"no history was given. {_HOW_TO_SAVE}"
            yield f"Lost work and time limits are not audited, since {cause}"

    def _what_runs_lack(self, accounts: Accounts) -> Iterator[str]:
        runs = accounts.runs
        if runs and not any(run.state for run in runs):
            yield f"No run has a state, so lost work cannot be found. {_HOW_TO_SAVE}"
        if is_snapshot(self._attribution.spans):
            return
        unmatched = "Past runs are not matched with Prometheus, since"
        if accounts.has_local_times:
            yield f"{unmatched} their times have no zone. {_HOW_TO_SAVE}"
        elif runs and not any(run.nodelist for run in runs):
            yield f"{unmatched} they name no nodes. {_HOW_TO_SAVE}"
        elif not self._state.nodes:
            yield f"{unmatched} that needs the list of nodes."
