"""These structs are what a scheduler writes to the ledger. Fields are named as their columns."""

from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from giveway._model.use import Stretch

UNSEEN = "unseen"
"""The ending of a run that was gone when a scheduler next looked."""

LATER_PART = "+"
"""In a key, this comes before the time at which a pod began a further run, with other GPUs."""

SLURM_SOURCE = "slurm "
"""The source of a Slurm cluster's rows is this, and the cluster's name."""
RECORDED_UNTIL = "recorded until "
"""Under this key and such a source is the time up to which Slurm's accounts have been read."""

EXTERNAL_TIER = "(outside)"
"""This stands in for the tier of work that Giveway did not start."""

RESERVED = "(reserved)"
"""This stands in for the user and the tier to which a team's unused reserved GPUs are charged."""

SHORTEST_WAIT = 2
"""A job that started within fewer seconds did not have to wait."""


class Wait(NamedTuple):
    """A Wait is how long one job waited for one of its runs, or has waited so far."""

    team: str
    tier: str
    gpus: int
    seconds: float


class Run(Struct, kw_only=True):
    """A run is one attempt of a job on one machine, or one pod."""

    key: str
    job: str
    kin: str
    """The owner's key, which it shares with any run that would replace it."""
    team: str
    user: str
    tier: str
    gpus: dict[str, int]
    """Thousandths of a GPU, by model."""
    node: str
    attempt: int
    checkpoint: str
    """How the job says that it saves, as `Checkpointing` prints it."""
    submitted_at: float
    waited: float | None
    """The seconds that it queued for, or None if it is left out of the statistics on waits."""
    started_at: float
    sweep: str | None = None
    """The id of the sweep of which its job is a task."""
    name: str | None = None
    """Its job's name."""
    time_limit: float | None = None
    deadline: float | None = None
    escalate_to: str | None = None
    """The tier to which its deadline could get its job promoted, or had."""
    earlier_tier: str | None = None
    """The tier that it had until `tier_changed_at`, if it has had another."""
    tier_changed_at: float | None = None
    serving: bool = False
    """Whether its job is a service, and not an interactive one."""
    gpu_memory: int | None = None
    """The MiB that it asked for on each GPU."""
    sweep_label: str | None = None
    """The sweep that a pod names. Its tasks are submitted singly, and reports count them so."""
    cards: list[int] | None = None
    """The numbers of its devices, where Giveway chooses those."""
    shadow_tier: str | None = None
    """For another scheduler's pod, the tier in which shadow mode pretended to schedule it."""


class Ending(Struct, frozen=True):
    """An ending says why a run ended, and what was lost."""

    kind: str
    reason: str
    redone: float = 0
    """The seconds of work that were lost."""
    idle: float = 0
    """The seconds for which it had been idle, if it was reclaimed."""


class UsageInterval(Struct):
    """A usage interval is a span of a run that one scheduler has watched."""

    run: Run
    since: float
    until: float
    borrowed: float = 0
    """The seconds of the span, weighted by the fraction of its GPUs that was borrowed."""
    measured: float = 0
    """The seconds for which its GPUs' utilisation is known."""
    used: float = 0
    """The measured seconds, weighted by utilisation."""
    ending: Ending | None = None
    stretches: tuple[Stretch, ...] = ()
    """What is new of its peak use. Of those with the same `since`, the last counts."""


class DecisionRow(Struct, frozen=True):
    """This is one of the engine's decisions, with its reason's kind and its reason in words."""

    at: float
    job: str
    team: str
    action: str
    kind: str
    reason: str


class DeadlineRow(Struct, frozen=True, kw_only=True):
    """This says how a deadline turned out. It is neither met nor missed if its job failed early."""

    key: str
    at: float
    """When its job ended, or when the deadline passed if that came first."""
    job: str
    sweep: str | None = None
    name: str | None = None
    team: str
    user: str
    tier: str
    submitted_at: float
    met: int = 0
    missed: int = 0
    """One row stands for all the tasks of a sweep that have missed it."""

    def replaces(self, other: "DeadlineRow") -> bool:
        """A job may end and be run again, but a miss is final."""
        return not other.missed and self.at >= other.at


class ReservedSpan(Struct):
    """This is a span of a team's reservation. Its amounts are thousandths of a GPU, by model."""

    reservation: str
    team: str
    since: float
    until: float
    reserved: dict[str, int]
    unused: dict[str, int]
    lent: dict[str, int]


class PeriodRow(Struct, frozen=True, kw_only=True):
    """This is a period of a reservation or of maintenance, as far as a server has seen it."""

    name: str
    date: int
    """The date at which it was set to begin, which tells it from others of its name."""
    team: str | None
    reason: str
    gpus: dict[str, int]
    devices: dict[str, tuple[int, ...]]
    """Those that it last had, by node."""
    since: float
    until: float


class FleetSpan(NamedTuple):
    """This is a span in which a source had so many thousandths of a GPU."""

    since: float
    until: float
    gpus: int


class Guarantees(NamedTuple):
    """These are the teams' guarantees from a moment on, in thousandths of a GPU."""

    at: float
    teams: dict[str, int]


class Batch(Struct):
    """A batch is what one scheduler writes in one transaction."""

    source: str
    """The name of the machine or cluster."""
    began: float
    """When this scheduler began to watch it."""
    intervals: list[UsageInterval] = []
    decisions: list[DecisionRow] = []
    key_values: dict[str, object] = {}
    is_complete: bool = False
    """Whether `intervals` covers every run that the source has, so that any other has ended."""
    deadlines: list[DeadlineRow] = []
    """No two have the same key."""
    reserved: list[ReservedSpan] = []
    periods: list[PeriodRow] = []
    fleet: FleetSpan | None = None
    guarantees: Guarantees | None = None
    is_shadow: bool = False
    """Whether the guarantees are only on trial."""


class VerdictKind(StrEnum):
    """These are the ways in which shadow mode finds that Giveway would have done otherwise."""

    SOONER = "sooner"
    """The job really waits, and would be running."""
    GAVE_WAY = "gave_way"
    """The job runs, and would have been stopped."""
    KEPT_WAITING = "kept_waiting"
    """The job runs, and would not have started when it did."""
    IDLE = "idle"
    """The job would have been reclaimed, and is still idle."""
    WOKE = "woke"
    """The job would have been reclaimed, and has since used its GPUs."""


class Verdict(Struct, frozen=True, kw_only=True):
    """A verdict is one such finding about one job."""

    kind: str
    subject: str
    """What tells this job from any other of its name. Every server gives the same."""
    job: str
    team: str
    user: str
    tier: str
    gpus: dict[str, int]
    """Thousandths of a GPU, by model."""
    reason: str
    cause: str = ""
    """What it would have given way to. It gives way once to each, however many servers say so."""
    checkpoint: str = ""
    lost: float = 0
    """The seconds of work that it would have lost."""


class VerdictSpan(Verdict, frozen=True, kw_only=True):
    """This is a span of time for which one server saw a verdict hold."""

    key: str
    source: str
    server: str
    since: float
    until: float


class Watch(Struct, frozen=True, kw_only=True):
    """A watch is an unbroken span of time for which one server in shadow mode saw a cluster."""

    key: str
    source: str
    server: str
    title: str
    judges_order: bool
    """Whether it judged starts and preemptions, and not only idleness."""
    measures_use: bool
    since: float
    until: float


def source_of_guarantees(source: str, *, is_shadow: bool) -> str:
    """Keep a trial's guarantees apart. On Slurm, shadow mode has the real server's source."""
    return f"shadow {source}" if is_shadow else source
