"""This module tells the dashboard of jobs, in the same terms on every kind of system.

Everyone with the dashboard's token sees all of this, so nothing here has room for a job's command,
its environment or its output.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import Struct

from giveway._engine import Engine, JobBrief, JobView, Phase
from giveway._model.reasons import OnHold
from giveway._model.status import checkpoint_status
from giveway._protocol.status import CheckpointStatus, DeadlineStatus, StartEstimateStatus
from giveway._service.clock import Clock
from giveway._service.reports import deadline_report
from giveway._store.ledger.rows import EXTERNAL_TIER

WAITING = "waiting"
RUNNING = "running"
STOPPING = "stopping"
LIVE = (WAITING, RUNNING, STOPPING)
"""A job in any other state has ended."""

_STATES = {Phase.RUNNING: RUNNING, Phase.STOPPING: STOPPING, Phase.STUCK: STOPPING}


class ListedJob(Struct, gc=False):
    """This is one line of the list of jobs. Its state is one of those that `status` shows."""

    id: str
    state: str
    user: str
    team: str
    tier: str
    gpus: int
    submitted_at: float
    since: float
    """When it began to wait, or started, or ended."""
    name: str | None = None
    sweep: str | None = None
    """The id of the sweep of which it is a task."""
    count: int = 1
    """How many tasks it stands for, if it is a range of them."""
    reason: str | None = None
    """How it ended, or why a range waits. Other reasons change too often to be kept."""


class JobDetails(Struct, kw_only=True):
    """This is how one job stands now."""

    job: ListedJob
    reason: str
    handle: str
    """What commands know it by."""
    is_held: bool = False
    standing: str | None = None
    nodes: list[str] = []
    time_limit: float | None = None
    checkpoints: CheckpointStatus | None = None
    idle: str | None = None
    deadline: DeadlineStatus | None = None
    owner_key: str | None = None
    """What it shares with the pods that it replaces."""
    attempts: int = 0


class Outlooks(NamedTuple):
    """These are the waiting jobs' places and estimated starts, as they were at one moment."""

    at: float
    places: dict[str, int]
    report: Callable[[str], StartEstimateStatus]
    """This takes an id in `places`. It can be slow, and any thread may call it."""


class JobSource:
    """A JobSource reads jobs from the engine. A driver's subclass adds what only it knows."""

    command_flag: str | None = None
    """The option that sends a command to this system. With None, no commands are offered."""
    reuses_ids = False
    """Whether a later job may have an ended one's id."""
    keeps_submit_time = True
    """Whether all the attempts of a job have the same time of submission."""
    knows_lost_work = True
    is_shadow = False
    """Whether the engine's decisions are only pretended."""

    def __init__(self, engine: Engine, clock: Clock, name_of: Callable[[str], str | None]) -> None:
        self._engine = engine
        self._clock = clock
        self._name_of = name_of

    def current(self) -> Iterator[ListedJob]:
        """Yield the jobs that have not ended. Scheduling may go on while they are read."""
        return map(self._listed, self._engine.briefs())

    def ended(self, since: float) -> Iterator[ListedJob] | None:
        """Yield the jobs that have ended, the latest first. With None, the ledger has to serve."""
        return None

    def other_outlooks(self) -> Callable[[], Outlooks] | None:
        """If the engine does not keep the queue, return what a thread can call to read it."""
        return None

    def own_spelling(self, job_id: str) -> str:
        """Return an id that a command printed, as this source writes it."""
        return job_id

    def idleness_of(self, view: JobView) -> str | None:
        """Say for how long a job has been idle, and what will come of that."""
        if view.idle is None:
            return None
        now = self._clock.now()
        if self.is_shadow:
            return f"{view.idle.describe_use(now)}; shadow mode stops no job"
        return view.idle.describe(now)

    def find(self, job_id: str) -> JobDetails | None:
        view = self._engine.job(job_id)
        if view is None or view.is_sweep:
            return None
        now = self._clock.now()
        job = view.job
        return JobDetails(
            job=self._listed(self._engine.brief(job_id)),
            reason=view.reason.describe(now),
            handle=job_id,
            is_held=isinstance(view.reason, OnHold),
            standing=view.quota_class if view.phase is Phase.RUNNING else None,
            nodes=list(dict.fromkeys(binding.node for binding in view.placement)),
            time_limit=job.time_limit,
            checkpoints=checkpoint_status(job.checkpointing, view.progress.checkpoints),
            idle=self.idleness_of(view),
            deadline=deadline_report(view, self._clock.date_ahead()) if view.deadline else None,
            owner_key=job.owner_key,
            attempts=view.progress.attempts,
        )

    def _listed(self, brief: JobBrief) -> ListedJob:
        job = brief.job
        return ListedJob(
            job.id,
            _STATES.get(brief.phase, WAITING),
            job.user,
            job.team,
            EXTERNAL_TIER if brief.external and brief.phase is not Phase.STOPPING else brief.tier,
            brief.gpus,
            job.submitted_at,
            brief.since,
            self._name_of(job.id),
            job.sweep_id,
        )
