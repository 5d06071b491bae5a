"""This module describes a job as its owner submitted it."""

from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from giveway._model.resources import Request
from giveway._protocol.units import parse_duration


class Checkpointing(Struct, frozen=True, cache_hash=True):
    """This is how a job says that it saves. With neither field set, it never does."""

    on_notice: bool = False
    interval: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Checkpointing":
        word = text.strip().lower().replace("_", "-").replace(" ", "-")
        if word in ("never", "on-notice"):
            return cls(on_notice=word == "on-notice")
        try:
            interval = parse_duration(text)
        except ValueError:
            interval = 0
        if not interval:
            raise ValueError(
                f"'{text}' is not a way to checkpoint. "
                "Write on-notice, never, or an interval such as 30m."
            )
        return cls(interval=interval)

    def __str__(self) -> str:
        if self.interval:
            return f"{self.interval:.10g}s"
        return "on-notice" if self.on_notice else "never"


class Relabelled(Struct, frozen=True):
    """An owner gave a job these labels after it started. They can only keep it from a reclaim."""

    tier: str
    serving: bool


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A job is the unit of scheduling: all of its tasks start together, and stop together."""

    id: str
    team: str
    user: str
    tier: str
    request: Request = field(name="demand")
    submitted_at: float
    checkpointing: Checkpointing = Checkpointing()
    grace: float | None = None
    """The seconds that it asks for between notice and stop."""
    time_limit: float | None = None
    interactive: bool = False
    requeue: bool = True
    """Whether it queues again after it has been preempted."""
    serving: bool = False
    """Whether it is a service, which is not expected to end."""
    may_preempt: bool = field(default=True, name="displaces")
    preemptible: bool = field(default=True, name="displaceable")
    yields_to_guarantees: bool = False
    """Whether, though not preemptible, it gives up borrowed GPUs to a guaranteed or protected job.

    This is for a service's replica, which loses only the time that it takes to start again.
    """
    completes_gang: bool = False
    """Whether it is the missing part of a gang that is running."""
    disruption_budgets: tuple[tuple[str, int], ...] = field(default=(), name="budgets")
    """How many disruptions stopping it would take from each budget."""
    return_delay: float = 0
    """How long its owner would take to bring it back after an eviction."""
    time_to_exit: float = 0
    """How long it may take to go once it is stopped, as a pod does. Only the calendar asks."""
    owner_key: str | None = field(default=None, name="lineage")
    """If a stopped job comes back under another id, as a pod does, the two share this key."""
    movable: bool = True
    """Whether consolidation may move it to another node."""
    fails_others: bool = False
    """Whether its owner may end its other jobs when this one is stopped."""
    stops_with: tuple[str, ...] = ()
    """The jobs that are charged for GPUs which it shares. It is preempted along with them."""
    relabelled: Relabelled | None = None
    max_devices: int | None = field(default=None, name="most_cards")
    """An elastic job on one node may be grown by the engine to this many devices."""
    replica_of: str | None = field(default=None, name="spare_of")
    """An elastic gang has a job for each worker above its minimum. This is the gang's id."""
    sweep_id: str | None = None
    """The id of the sweep of which it is a task."""
    queued_at: float | None = None
    """When its gate last opened, if it has had one."""
    retries: int = 0
    """How many times it is queued again after it has failed."""
    requeue_at_limit: bool = False
    """Whether it is queued again when it reaches its time limit."""
    deadline: float | None = None
    """The date by which it should have ended, in Unix time. It takes a time limit."""
    escalate_to: str | None = None
    """The tier to which it is promoted if its deadline requires. Once it has been, None."""

    def promoted_to(self, tier: str) -> "Job":
        return replace(self, tier=tier, escalate_to=None)

    @property
    def ages_from(self) -> float:
        """The moment that gives it its place among its equals."""
        return self.submitted_at if self.queued_at is None else self.queued_at

    @property
    def comes_back(self) -> bool:
        return self.requeue and not self.interactive


class QuotaClass(StrEnum):
    """A job's quota class says by what right it holds its GPUs. Users know it as its standing."""

    PROTECTED = "protected"
    GUARANTEED = "guaranteed"
    BORROWING = "borrowing"
    ELASTIC = "spare"


class Outcome(StrEnum):
    """An outcome says how a job left the scheduler for good."""

    FINISHED = "finished"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed-out"
    PREEMPTED = "preempted"
    RECLAIMED = "reclaimed"
