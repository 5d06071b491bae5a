"""These are the shapes of the JSON that schedulers report, and that commands print.

Drivers produce them, and backends return them. Their keys are public, and docs/reference.md lists
them. Moments are Unix times, spans are seconds, and amounts of GPU are in whole GPUs.

One shape serves every kind of scheduler. Each leaves out the keys that mean nothing for it, so a
printer shows what is there and need not ask where it came from.
"""

from typing import Any, NotRequired, Required, TypedDict

from giveway._protocol.errors import UserError
from giveway._protocol.units import show_duration

Quota = float | dict[str, float] | None
"""An amount of GPUs, or an amount for each model. None means that the policy sets none."""


class ReasonStatus(TypedDict):
    """This says why a job waits, runs or stopped. `kind` is for programs, and `text` for people."""

    kind: str
    text: str
    obstacle: NotRequired[str]
    claimant: NotRequired[str]
    """For a preemption, the id of the preemptor."""
    ground: NotRequired[str]
    """For a preemption, the rule that allowed it."""
    signal: NotRequired[int]
    """For a command that a signal killed, the signal's number."""
    starts_at: NotRequired[float]
    ends_at: NotRequired[float | None]
    """For a job that the calendar keeps waiting, the dates of the period that is in its way."""
    repeat: NotRequired[str]
    """How often that period recurs, if the job can never fit between two of them."""


class IdleStatus(TypedDict):
    """This describes a running job whose GPUs are idle."""

    since: float
    stop_at: float | None
    """When it may be reclaimed. With None, it will not be."""
    snoozed_until: float | None
    text: str


class CheckpointStatus(TypedDict, total=False):
    """This is how a job says that it saves, and how it has been seen to."""

    checkpoint: str
    saved_at: float | None
    save_seconds: float | None
    at_notice: str | None
    """What it did at its last notice."""


class DeadlineStatus(TypedDict):
    """This says how a job stands to its deadline. Its moments are dates, as in BookingStatus."""

    at: float
    state: str
    """It is "on-track", "at-risk" or "missed". If the job ends in time, it is "met" or "void"."""
    latest_start: float | None
    """When it has to start, to have what is left of its time limit. None once it has ended."""
    escalate_to: str | None
    """The tier to which it may yet be promoted."""
    promote_at: float | None
    """When that will be, as things stand."""
    promotion_refused: str | None
    """Why it cannot be promoted, as things stand."""
    promoted_from: NotRequired[str | None]
    """The tier that it had, if it has been promoted."""
    verdict: NotRequired["DeadlineVerdict"]
    """One machine's `why` has this, for a job that has not ended."""


class JobStatus(CheckpointStatus, total=False):
    """This is one job, as `giveway status` lists it."""

    id: Required[str]
    state: Required[str]
    reason: Required[ReasonStatus | None]

    # Every scheduler reports these. Only `why` on a pod may lack them.
    user: str | None
    team: str | None
    tier: str | None
    standing: str | None
    """Its quota class, while it runs."""
    over_cap: bool
    """Whether its tier is protected, but its team's cap has no room for it."""
    gpus: float
    idle: IdleStatus | None
    preemptions: int
    submitted_at: float
    waiting_since: float | None
    started_at: float | None
    deadline: DeadlineStatus | None
    """An older server does not report it."""

    # One machine reports these.
    name: str | None
    command: list[str] | None
    """It is shown only to the job's owner."""
    cards: list[int]
    """The numbers of the GPUs that it holds now."""
    virtual: bool
    elastic: list[int] | None
    """The minimum and the maximum size of an elastic job."""
    gpu_memory_mib: int | None
    utilisation: float | None
    time_limit: float | None
    attempts: int
    overdue_at: float | None
    """When it will count as starving, since smaller jobs have overtaken it."""
    stop_at: float | None
    """When its grace ends, if it has been given notice."""
    ended_at: float | None
    exit_code: int | None
    ran: float | None
    """How long all its attempts have run."""
    lost: float | None
    """How much of that was lost to interruptions, and had to be done again."""
    peak_memory_mib: int | None
    held: bool
    """Whether it is on hold. A job that runs is held from when it is next queued."""
    tasks: dict[str, int] | None
    """For a sweep, or a range of its tasks: how many are in each state."""
    sweep: str | None
    """For a task, the id of its sweep."""
    values: dict[str, str] | None
    """For a task, what `--each` gave it. They are shown only to its owner."""

    # Kubernetes reports these. For a Job, it also has those above that have a meaning there.
    pods: int
    node_names: list[str]
    """The nodes that its pods run on. The scheduler's own list of jobs lacks this."""


class VictimStatus(TypedDict):
    """This is a job that would give way to a waiting one. A dry run also says whose it is."""

    id: str
    reason: ReasonStatus
    name: NotRequired[str | None]
    user: NotRequired[str]
    tier: NotRequired[str]


class LikeJobsStatus(TypedDict):
    """Of so many recent `jobs` that were like a waiting one, 8 in 10 started `within` this time."""

    within: int
    """The seconds from now."""
    jobs: int
    text: str


class DeadlineVerdict(TypedDict):
    """This says whether a job's deadline looks safe. `text` is a whole sentence."""

    verdict: str
    """It is "safe", "in-danger", "unknown" or "missed"."""
    text: str


class StartEstimateStatus(TypedDict):
    """This is a job's `place` among so many `waiting`, and when it is expected to start."""

    place: int | None
    waiting: int
    start_at: float | None
    rough: NotRequired[bool]
    giving_way: NotRequired[list[VictimStatus]]
    like_jobs: NotRequired[LikeJobsStatus]
    deadline: NotRequired[DeadlineVerdict]


class RunStatus(TypedDict):
    """This is one attempt of a job."""

    attempt: int
    cards: list[int]
    started_at: float
    ended_at: float | None
    exit_code: int | None
    lost: float | None
    peak_memory_mib: int | None
    reason: ReasonStatus | None
    """Why it ended."""


class DecisionStatus(TypedDict):
    """This is one decision that the scheduler made about a job."""

    at: float
    action: str
    reason: ReasonStatus


class PeriodStatus(TypedDict):
    """This is a period of the calendar that a running job would outlast. Its moments are dates."""

    name: str
    team: str | None
    reason: str
    starts_at: float
    ends_at: float | None
    fate: str
    """It is "leaving", "losing-work" or "in-the-way", after the lists of BookingStatus."""


class JobStory(JobStatus, total=False):
    """This is a job with its past and its estimated start, as `giveway why` shows it."""

    decisions: Required[list[DecisionStatus]]
    devices: list[str]
    """On Kubernetes, the devices of its pods' claims, each as DRIVER/POOL/NAME."""
    outlook: StartEstimateStatus | None
    now: float
    periods: list[PeriodStatus]
    shadow: bool
    """This is there, and true, if its decisions were not carried out."""
    runs: list[RunStatus]
    retries: int
    """How many times it has been tried again after failing."""
    at_once: int | None
    task_numbers: dict[str, str] | None
    """For a sweep, its tasks in each state, as in "1-3,7"."""
    tasks_started: str | None
    """And those that have run at all."""
    checkpoint_dir: str | None
    output: str | None
    """The file that `--output` named. This and the folder are shown only to the job's owner."""


class RepeatStatus(TypedDict):
    """This says what `rerun` or `resume` has queued again."""

    id: str
    count: int
    """How many jobs or tasks that is. It may be none."""
    dependents: list[str]
    """The jobs that had ended for want of those, and now wait for them again."""


class JobFilter(TypedDict, total=False):
    """A JobFilter chooses the jobs that meet all of its conditions."""

    user: str
    team: str
    teams_below: list[str]
    """A scheduler fills this in, since `team` also chooses the jobs of its sub-teams."""
    tier: str
    name: str
    """It may have `*` and `?`, as in a shell."""
    states: list[str]
    """A sweep is chosen if any of its tasks is in one of these."""


class DryRunStatus(TypedDict):
    """This is what would happen to a job if it were submitted now."""

    now: float
    tasks: NotRequired[int | None]
    """How many tasks it has, if it is a sweep. The rest is then about the first of them."""
    team: str
    tier: str
    virtual: bool
    reason: ReasonStatus | None
    """Why it would wait."""
    standing: ReasonStatus | None
    """The reason that it would start with, if its start can be foreseen."""
    cards: list[int] | None
    portion: str | None
    """Its share or slice in words, if it would have less than whole GPUs."""
    outlook: StartEstimateStatus
    deadline: NotRequired[DeadlineStatus | None]


class DryRunPlan(TypedDict):
    """This is a dry run where the scheduler can judge only a job that exists."""

    plan: list[str]
    """Whole sentences, on what would be made."""


class TeamStatus(TypedDict):
    """This is a team's quotas, and how much of them it uses."""

    name: str
    parent: str | None
    guarantee: Quota
    limit: Quota
    protected_cap: float | None
    used: float
    protected: float
    borrowed: float
    spare: float
    """What its elastic jobs hold above their minimum."""
    over_limit: float
    budget_used: float | None
    """The fraction of this month's spend limit that it has used."""
    cpus: NotRequired[float]
    """What its running jobs have asked for. An older server reports none of these three."""
    cpu_limit: NotRequired[float | None]
    memory_mib: NotRequired[int]
    memory_limit_mib: NotRequired[int | None]
    mig_slices: NotRequired[dict[str, int]]
    """For each profile in `mig_limit`, how many slices count against that."""
    mig_limit: NotRequired[dict[str, int]]


class ExternalUseStatus(TypedDict):
    """This is a user's processes that use a GPU, and that Giveway did not start."""

    user: str
    team: str
    pids: list[int]


class GpuStatus(TypedDict):
    """This is one GPU of a machine, or one MIG slice."""

    index: int
    uuid: str | None
    model: str
    virtual: bool
    mig_on: bool
    mig_profile: str | None
    slice_of: int | None
    """For a slice, the index of its GPU."""
    state: str
    fault: str | None
    jobs: list[str]
    share_given: float
    outside: list[ExternalUseStatus]
    utilisation: float | None
    memory_used_mib: int | None
    memory_mib: int | None


class NodeSizeStatus(TypedDict):
    """This says that so many `nodes` have so many `devices` each."""

    devices: int
    nodes: int


class ModelStatus(TypedDict):
    """This counts a cluster's devices of one model and one kind of slice."""

    model: str | None
    slice: str | None
    devices: int
    cordoned: int
    failed: int
    gpus: float
    free: float
    resource: NotRequired[str]
    """What a pod asks for to get one. An older server reports none of these four."""
    node_sizes: NotRequired[list[NodeSizeStatus]]
    memory_mib: NotRequired[int]
    """The least that one of them has, or 0 if that is not known."""


class BookingStatus(TypedDict):
    """This is the present or next period of a reservation, or of maintenance.

    Its moments are dates. Others are on the scheduler's steady clock, which may differ from the
    date if that has been set.
    """

    name: str
    kind: str
    """It is "reservation", "maintenance", or "drained" for a drain that stops no job."""
    team: str | None
    reason: str
    starts_at: float
    ends_at: float | None
    """With None, it lasts until it is undone."""
    has_begun: bool
    repeat: str | None
    lead_time: float | None
    """How long before its start it keeps off jobs that could not leave. With None, always."""
    in_policy: bool
    """If it is not in the policy, `giveway drain` or a node's annotation has made it."""
    devices: dict[str, list[int]]
    """The numbers of the GPUs that are set aside for it, by node. These can change."""
    node_count: NotRequired[int]
    """On how many nodes those are. A cluster cuts `devices` and the lists of jobs short."""
    gpus: float
    missing: float
    """The GPUs that it asks for, and that the fleet cannot give it."""
    unused: float
    """The GPUs that its team does not use now."""
    lent: float
    """The part of those that other teams' jobs hold."""
    in_the_way: list[str]
    """The jobs that may outlast its start, and that will not be stopped."""
    leaving: list[str]
    """The jobs that will get notice for it, save, and be queued again."""
    losing_work: list[str]
    """The jobs that will be stopped for it, though they do not save on notice."""
    may_fail: NotRequired[list[str]]
    """In a cluster, the jobs in those two lists whose workloads count an eviction as a failure."""


class ServerStatus(TypedDict, total=False):
    """This describes the scheduler itself."""

    version: Required[str]
    now: float

    # One machine reports these.
    pid: int | None
    """With None, no server is running, and the jobs are as the last one left them."""
    home: str
    shared: bool
    virtual: bool
    gpus: int
    visible_devices: str | None
    """The CUDA_VISIBLE_DEVICES that it keeps to."""
    policy: str | None
    prices: dict[str, float]
    currency: str

    # Kubernetes reports these.
    nodes: int
    leader: str | None
    dashboard: str | None

    shadow: bool
    """This is there, and true, if Giveway only says what it would do."""

    cluster: str
    """Slurm reports its ClusterName, and `nodes`."""


class MigChangeStatus(TypedDict):
    """This is a node's present or last change of MIG layout."""

    node: str
    step: str
    has_ended: bool
    planned_at: float
    step_at: float
    for_job: str | None
    by: str | None
    layout: str
    problem: str | None
    text: str


class JobListing(TypedDict):
    """This is the part of a status that is about jobs."""

    jobs: list[JobStatus]
    job_counts: NotRequired[dict[str, int]]
    """How many jobs are in each state, where the list of jobs may be cut short."""
    waiting_left_out: NotRequired[int]
    """How many jobs the list lacks because only a table was wanted. It is not public."""


class SchedulerStatus(JobListing):
    """This is all that `giveway status` shows."""

    server: ServerStatus
    problems: list[str]
    teams: list[TeamStatus]
    calendar: NotRequired[list[BookingStatus]]
    """The earliest comes first. An older server does not report it."""
    gpus: NotRequired[list[GpuStatus]]
    """One machine lists each of its GPUs."""
    models: NotRequired[list[ModelStatus]]
    """A cluster counts its GPUs by model."""
    mig_changes: NotRequired[list[MigChangeStatus]]
    """Those that are under way come first, and then the latest."""
    mig: NotRequired[dict[str, Any]]
    """The engine's MigState, for `giveway mig-plan`. It is not public."""


class DisplacedStatus(TypedDict):
    """This is a team's reservation that maintenance leaves short of so many `gpus`."""

    name: str
    gpus: float
    starts_at: float
    """The date of the first period in which it is short."""
    later_periods: NotRequired[int | None]
    """How many more of its periods that maintenance overlaps. None stands for all of them."""


class DrainResult(TypedDict):
    """This says what `giveway drain` has done, or undone."""

    drains: list[BookingStatus]
    """The one that was made, or those that were undone as they stood before."""
    calendar: list[BookingStatus]
    """The whole calendar, as it is afterwards."""
    displaced: NotRequired[list[DisplacedStatus]]
    """The reservations that a new drain takes GPUs from."""
    advice: NotRequired[str]
    """Whole sentences on what follows from a new drain, where the usual ones do not hold."""
    gpus: NotRequired[list[GpuStatus]]
    """One machine lists each of its GPUs."""


class StatusFile(TypedDict):
    """A status file is how a server that commands cannot ask tells them what only it knows.

    `serve --slurm` keeps one, and so does shadow mode on Kubernetes. Each adds keys of its own.
    """

    version: str
    host: str
    written_at: float
    stale_at: float
    """If the file has not been written again by then, the server has stopped."""


def require_current(found: StatusFile, now: float) -> None:
    if now > found["stale_at"]:
        silence = show_duration(now - found["written_at"])
        raise UserError(f"the server on {found['host']} has been silent for {silence}.")
