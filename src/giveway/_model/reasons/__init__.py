"""A reason says why a job starts, waits or stops, both as data and in words.

The words are a clause that can follow "job 7 waits:". Reasons are stored under their tags, so a
tag or a field's stored name never changes.
"""

from giveway._model.reasons.base import NodeCounts, Reason, name_jobs
from giveway._model.reasons.gates import (
    AwaitingJobs,
    AwaitingRetry,
    AwaitingTasks,
    Eligible,
    NotBefore,
    OnHold,
)
from giveway._model.reasons.impossible import (
    DomainTooSmall,
    FitsNoNode,
    LargerThanLimit,
    LargerThanUserLimit,
    NoSuchDevice,
    RequestUnstated,
    TooLarge,
)
from giveway._model.reasons.running import (
    Admitted,
    DeadlineAtRisk,
    DeadlineMissed,
    Escalated,
    Idle,
    WillLoseWork,
)
from giveway._model.reasons.stopping import (
    BrokenGang,
    Cancelled,
    Cleared,
    Deleted,
    DependencyFailed,
    Exited,
    Preempted,
    PreemptionReason,
    Reclaimed,
    Repeated,
    Requeued,
    Resized,
    RunLost,
    StopReason,
    TasksEnded,
    TimeLimitReached,
)
from giveway._model.reasons.waiting import (
    OVERLAP,
    AtLimit,
    AtProtectedCap,
    AtUserLimit,
    AwaitingIdleGpus,
    AwaitingLayout,
    AwaitingRelease,
    AwaitingTurn,
    Behind,
    BehindDeadline,
    Booked,
    DevicesUnavailable,
    DisruptionBudgetForbids,
    Fragmented,
    HeldBack,
    InsufficientGpus,
    JustShrunk,
    LayoutObstacle,
    LayoutStays,
    NoDomainFree,
    NominationFailed,
    NoNodeTakesIt,
    NoSliceFree,
    NotLent,
    NotYetWorthIt,
    OverBudget,
    PreemptionOff,
    ReservedForAnother,
    Shortage,
    ShortOfCpuOrMemory,
    Starving,
    StarvingBlocked,
    VictimsCannotSave,
    WithinMinRuntime,
)

__all__ = [
    "HELD_BY_POLICY",
    "OVERLAP",
    "Admitted",
    "AnyReason",
    "AtLimit",
    "AtProtectedCap",
    "AtUserLimit",
    "AwaitingIdleGpus",
    "AwaitingJobs",
    "AwaitingLayout",
    "AwaitingRelease",
    "AwaitingRetry",
    "AwaitingTasks",
    "AwaitingTurn",
    "Behind",
    "BehindDeadline",
    "Booked",
    "BrokenGang",
    "Cancelled",
    "Cleared",
    "DeadlineAtRisk",
    "DeadlineMissed",
    "Deleted",
    "DependencyFailed",
    "DevicesUnavailable",
    "DisruptionBudgetForbids",
    "DomainTooSmall",
    "Eligible",
    "Escalated",
    "Exited",
    "FitsNoNode",
    "Fragmented",
    "HeldBack",
    "Idle",
    "InsufficientGpus",
    "JustShrunk",
    "LargerThanLimit",
    "LargerThanUserLimit",
    "LayoutObstacle",
    "LayoutStays",
    "NoDomainFree",
    "NoNodeTakesIt",
    "NoSliceFree",
    "NoSuchDevice",
    "NodeCounts",
    "NominationFailed",
    "NotBefore",
    "NotLent",
    "NotYetWorthIt",
    "OnHold",
    "OverBudget",
    "Preempted",
    "PreemptionOff",
    "PreemptionReason",
    "Reason",
    "Reclaimed",
    "Repeated",
    "RequestUnstated",
    "Requeued",
    "ReservedForAnother",
    "Resized",
    "RunLost",
    "ShortOfCpuOrMemory",
    "Shortage",
    "Starving",
    "StarvingBlocked",
    "StopReason",
    "TasksEnded",
    "TimeLimitReached",
    "TooLarge",
    "VictimsCannotSave",
    "WillLoseWork",
    "WithinMinRuntime",
    "name_jobs",
]

HELD_BY_POLICY = (
    AtLimit,
    AtUserLimit,
    LargerThanLimit,
    LargerThanUserLimit,
    AtProtectedCap,
    OverBudget,
    HeldBack,
    BehindDeadline,
    Booked,
)
"""More GPUs would not help a job that waits for one of these."""


AnyReason = (
    Admitted
    | TooLarge
    | FitsNoNode
    | NoSuchDevice
    | DomainTooSmall
    | LargerThanLimit
    | LargerThanUserLimit
    | RequestUnstated
    | AtLimit
    | AtUserLimit
    | NotLent
    | AtProtectedCap
    | OverBudget
    | Idle
    | DevicesUnavailable
    | InsufficientGpus
    | Fragmented
    | NoDomainFree
    | AwaitingIdleGpus
    | JustShrunk
    | NoSliceFree
    | AwaitingLayout
    | LayoutStays
    | ShortOfCpuOrMemory
    | NoNodeTakesIt
    | PreemptionOff
    | VictimsCannotSave
    | DisruptionBudgetForbids
    | NominationFailed
    | WithinMinRuntime
    | NotYetWorthIt
    | AwaitingRelease
    | HeldBack
    | ReservedForAnother
    | Starving
    | StarvingBlocked
    | Booked
    | BehindDeadline
    | DeadlineAtRisk
    | DeadlineMissed
    | WillLoseWork
    | Escalated
    | Behind
    | AwaitingTurn
    | OnHold
    | AwaitingJobs
    | NotBefore
    | AwaitingRetry
    | AwaitingTasks
    | Eligible
    | StopReason
    | Repeated
    | DependencyFailed
    | TasksEnded
    | RunLost
    | Exited
)
