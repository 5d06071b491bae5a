"""This module states what every backend does.

It holds only types, so code that has to start fast imports it under TYPE_CHECKING.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NotRequired, Protocol, TypedDict

from giveway._backends.job_spec import JobSpec
from giveway._model.mig_changes import MigChange
from giveway._protocol.status import (
    BookingStatus,
    DrainResult,
    DryRunPlan,
    DryRunStatus,
    JobFilter,
    JobStatus,
    JobStory,
    RepeatStatus,
    SchedulerStatus,
)

Remark = Callable[[str], None]
"""A backend prints nothing. It is given one of these, for its warnings and asides to the user."""


class AttemptOutput(Protocol):
    """This reads what one attempt of a job prints."""

    def was_removed(self) -> bool:
        """Say whether the output of an attempt that has ended is no longer there."""

    def read(self) -> Iterator[tuple[int, bytes]]:
        """Yield what has been printed since the last call, with its stream's number: 1 or 2."""


class StoredJobs(Protocol):
    """This answers a machine's `status`, `why` and `watch` from its files, with no server."""

    has_any: bool

    def answer(self, operation: str, arguments: Mapping[str, object]) -> dict[str, Any]: ...


class SnoozeResult(TypedDict):
    """This says what was snoozed, and for how long."""

    subject: str
    """As in "job 7" or "pod default/train"."""
    seconds: float
    is_confirmed: bool
    """Whether the scheduler has granted that long. If not, its policy may yet cut it short."""


class JobChanges(TypedDict, total=False):
    """This says what `update` is to change. What it leaves out stays as it is."""

    tier: str
    time_limit: float
    deadline: float | None
    """A Unix time. None drops the deadline, and the escalation with it."""
    escalate: str | None


class DrainTargets(TypedDict):
    """This says what a drain covers. With neither cards nor nodes, that is everything."""

    cards: list[int]
    """With nodes, these cards on each of them."""
    nodes: list[str]


class DrainSpec(DrainTargets):
    """A DrainSpec takes GPUs out of service."""

    start: float | None
    """The Unix time by which jobs are to have left. With None it begins now, and stops no job."""
    duration: float | None
    """With None, it lasts until it is undone."""
    lead_time: NotRequired[float | None]
    """How long before its start it keeps off jobs that could not leave. With None, from now on."""
    reason: str


class StopResult(TypedDict):
    """This counts the jobs that a scheduler left for the next one."""

    running: int
    waiting: int
    next_period: BookingStatus | None
    """The first in the calendar, for which nothing is done while no scheduler runs."""


class UsageQuery(TypedDict):
    """This asks for a usage report on a period."""

    since: float
    until: float
    by: list[str]
    prices: tuple[dict[str, float], str] | None
    """Prices by model and their currency, to use in place of the scheduler's."""


class Backend(Protocol):
    """A Backend is the client of one scheduler. Making one does no I/O.

    A method raises UserError if it fails, or if this kind of scheduler cannot do it. The error is
    a NoServer if the scheduler is not there at all.

    Wherever a method takes a job's id, that may name a sweep ("7"), one of its tasks ("7.3") or a
    range of them ("7.3-10"). A sweep or a range is reported as one job, with `tasks`.
    """

    how_to_submit: str
    """A sentence that tells a newcomer how to give this scheduler a job."""

    # These are for a job's owner.

    def submit(self, spec: JobSpec) -> JobStatus:
        """Queue a job, and return it as it is just afterwards."""

    def hand_over_terminal(self, spec: JobSpec) -> None:
        """Replace this process with the scheduler's own program for interactive jobs, as srun is.

        If it has none, return. The job is then submitted, and attached to.
        """

    def dry_run(self, spec: JobSpec) -> DryRunStatus | DryRunPlan:
        """Say what would happen to a job, and submit nothing."""

    def manifest(self, spec: JobSpec) -> str:
        """Return what `submit` would hand to the system under the scheduler, and submit nothing."""

    def status(
        self,
        *,
        all_jobs: bool = False,
        job_ids: Sequence[str] = (),
        wanted: JobFilter | None = None,
        most_waiting: int | None = None,
    ) -> SchedulerStatus:
        """Return the GPUs, teams and jobs. Without `all_jobs`, old jobs may be left out.

        A sweep is one job. With `job_ids`, only those are listed, and a sweep as its tasks.
        With `most_waiting`, a scheduler may list only so many waiting jobs, the caller's own first.
        """

    def select(self, job_ids: Sequence[str], wanted: JobFilter) -> list[str]:
        """Return the ids of the jobs, and ranges of tasks, that are chosen and have not ended."""

    def in_order_of_submission(self, job_ids: Sequence[str]) -> list[str]:
        """Sort ids, so that a job comes after those that it runs after."""

    def user_name(self) -> str:
        """Return the name under which the scheduler knows the caller's jobs."""

    def why(self, job_id: str) -> JobStory:
        """Return a job, with the decisions on it and its estimated start."""

    def watch(
        self, job_id: str, *, for_output: bool = False, known: JobStatus | None = None
    ) -> Iterator[JobStatus]:
        """Yield the job now and whenever it is seen to change, until it has ended.

        A state that is soon over may be skipped, and `why` has what happened in between.
        With `for_output`, the caller must be allowed to read the job's output, and the job is also
        yielded often while it may be printing. A sweep always is, while any task runs.
        `known` is the job as `submit` or `cancel` has
        just returned it, and is yielded first.
        """

    def open_output(
        self, job_id: str, attempt: int, *, with_outcome: bool = False
    ) -> AttemptOutput:
        """Return a reader of an attempt's output. The attempt need not have started.

        The lines in which a function's outcome comes back from a pod are left out unless asked for.
        """

    def attach(self, job_id: str) -> bool:
        """Join this terminal to an interactive job's until it ends. False means not yet."""

    def cancel(self, job_id: str) -> JobStatus:
        """Cancel a job, and return it. It may still be stopping, or have ended before."""

    def hold(self, job_id: str, *, held: bool) -> JobStatus:
        """Keep a job out of the queue or let it back in, and return it."""

    def requeue(self, job_id: str) -> JobStatus:
        """Give a running job notice, after which it is queued again. Return it."""

    def rerun(self, job_id: str, *, only_failed: bool, time_limit: float | None) -> RepeatStatus:
        """Queue a job that has ended again, to run from its start."""

    def resume(self, job_id: str, *, time_limit: float | None) -> RepeatStatus:
        """Queue a job that has ended without success again, to go on from its checkpoint."""

    def update(self, job_id: str, changes: JobChanges) -> JobStatus:
        """Change a job's settings, and return the job."""

    def snooze(self, job_id: str, seconds: float) -> SnoozeResult:
        """Keep a job from being reclaimed while it is idle. With 0 seconds, end that."""

    # These are for whoever looks after the scheduler.

    def drain(self, spec: DrainSpec) -> DrainResult:
        """Close GPUs to new jobs, or enter maintenance in the calendar."""

    def undo_drains(self, targets: DrainTargets) -> DrainResult:
        """Take cards or nodes out of the drains that name them. With neither, undo every drain."""

    def undo_drain_named(self, name: str) -> DrainResult:
        """Undo the drain that has this name in the calendar. Such a name has a space in it."""

    def stop(self) -> StopResult:
        """Stop the scheduler, and return once it has exited. Its jobs run on."""

    def dashboard_link(self) -> str:
        """Return the dashboard's URL, with its token."""

    def usage_report(self, query: UsageQuery) -> dict[str, Any] | None:
        """Return the scheduler's own report, or None if the caller must read its ledger."""

    def ledger_address(self) -> str:
        """Return the file or URL of the scheduler's ledger, as far as it is known from here."""

    def change_mig_layouts(self, changes: Sequence[MigChange]) -> None:
        """Have the scheduler begin these. `status` then reports each under its `planned_at`."""

    def mig_apply_command(self, node: str, config: str) -> str:
        """Return the shell command that gives a node one of `giveway mig-plan`'s layouts."""
