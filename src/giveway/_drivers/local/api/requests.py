"""These are the requests that a client may send. On a shared machine, none can be trusted."""

from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from giveway._model.mig_changes import MigChange
from giveway._protocol.errors import UserError
from giveway._protocol.status import JobFilter
from giveway._protocol.task_numbers import split_task_id
from giveway._protocol.units import LONGEST_DURATION

Seconds = Annotated[float, Meta(ge=0, le=LONGEST_DURATION)]
PositiveSeconds = Annotated[float, Meta(gt=0, le=LONGEST_DURATION)]
Amount = Annotated[int, Meta(ge=0, le=10**12)]
Date = Annotated[float, Meta(ge=0, le=1e11)]
MOST_RETRIES = 1000
MOST_IDS = 1000

_MAX_NAME_LENGTH = 100
_NAME_FIELDS = ("name", "team", "tier", "token", "mig", "escalate")


class ApiRequest(Struct, tag_field="operation", forbid_unknown_fields=True):
    """This is the base of all requests. The JSON key `operation` says which one is meant."""

    def __post_init__(self) -> None:
        for name in _NAME_FIELDS:
            _check_name(name, getattr(self, name, None))
        _check_name("reason", getattr(self, "reason", None) or None)
        for model in getattr(self, "gpu_models", ()):
            _check_name("model", model)
        if hasattr(self, "job"):
            _check_id(self.job)
        job_ids = [*chain(*(getattr(self, name, ()) for name in ("jobs", "after", "after_any")))]
        if len(job_ids) > MOST_IDS:
            raise UserError(
                f"one request can name {MOST_IDS:,} jobs at most. A whole sweep counts as one."
            )
        for job_id in job_ids:
            _check_id(job_id)


def _check_id(job_id: str) -> None:
    """The numbers of a sweep's tasks may be a long list, and are checked as they are read."""
    sweep_id, _ = split_task_id(job_id)
    _check_name("job", sweep_id or job_id)


def _check_name(kind: str, text: str | UnsetType | None) -> None:
    """Refuse a name that would be unsafe to show on other people's terminals."""
    if text is None or text is UNSET:
        return
    if not (text.isprintable() and 0 < len(text) <= _MAX_NAME_LENGTH):
        raise UserError(
            f"{text[:_MAX_NAME_LENGTH]!r} is not a usable {kind}. "
            f"Use 1 to {_MAX_NAME_LENGTH} printable characters."
        )


class Hello(ApiRequest, tag="hello"):
    """This asks the server to describe itself."""


class Submit(ApiRequest, tag="submit", kw_only=True):
    """This submits a job. Most fields are the options of `giveway run`."""

    token: str
    """The client makes this up, so that it can safely send the request again."""
    command: Annotated[list[str], Meta(min_length=1)]
    folder: str
    environment: dict[str, str]
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    gpus: Amount | None = None
    max_gpus: Amount | None = field(default=None, name="most_gpus")
    gpu_share: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """Thousandths of each GPU."""
    gpu_memory: Amount = 0
    gpu_models: Annotated[list[str], Meta(max_length=32)] = []
    isolated: bool = False
    mig: str | None = None
    dry_run: bool = False
    cpu: Amount = 0
    memory: Amount = 0
    name: str | None = None
    team: str | None = None
    tier: str | None = None
    checkpoint: str = "never"
    signal: Annotated[int, Meta(ge=1, le=64)] | None = 15
    grace: Seconds | None = None
    time_limit: PositiveSeconds | None = None
    deadline: Date | None = None
    escalate: str | None = None
    interactive: bool = False
    requeue: bool = True
    serving: bool = False
    array: str | None = None
    each: list[tuple[str, Annotated[list[str], Meta(min_length=1)]]] = []
    at_once: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    after: list[str] = []
    after_any: list[str] = []
    begin: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    retries: Annotated[int, Meta(ge=0, le=MOST_RETRIES)] = 0
    requeue_at_limit: bool = False
    checkpoint_dir: str | None = None
    output: str | None = None
    error_output: str | None = None
    on_exit: list[str] = []
    hook: str | None = None
    variables: dict[str, str] = {}
    scripts: dict[str, int] = {}


class Status(ApiRequest, tag="status"):
    """This asks for the GPUs, teams and jobs. With `all`, every ended job is listed too."""

    all: bool = False
    jobs: list[str] = []
    """Only these are listed, and for a sweep, its tasks."""
    wanted: JobFilter = field(default_factory=JobFilter)
    most_waiting: Amount | None = None
    """No more waiting jobs than this are listed, and the caller's own come first."""


class Select(ApiRequest, tag="select"):
    """This asks for the ids of the jobs and tasks that a filter chooses, and have not ended."""

    jobs: list[str]
    """If any are named, only they and their tasks are chosen from."""
    wanted: JobFilter


class Why(ApiRequest, tag="why"):
    """This asks for one job, with its history and its estimated start."""

    job: str


class Watch(ApiRequest, tag="watch"):
    """This is answered once the job differs from `revision`, or after `within` seconds."""

    job: str
    revision: str = ""
    within: Annotated[float, Meta(ge=0, le=60)] = 0
    for_output: bool = False
    """Whether the client means to read the job's output, which only its owner may do."""


class JobChange(ApiRequest):
    """This is the base of the requests that change a job, a sweep or some of its tasks."""

    job: str


class Cancel(JobChange, tag="cancel"):
    """This cancels a job, whether it waits or runs."""


class Hold(JobChange, tag="hold"):
    """This keeps a job out of the queue, or lets it back in."""

    held: bool


class Requeue(JobChange, tag="requeue"):
    """This gives a running job notice, and then queues it again."""


class Repeat(ApiRequest, tag="repeat", kw_only=True):
    """This queues a job that has ended again, under the same id."""

    job: str
    from_checkpoint: bool
    only_failed: bool = False
    time_limit: PositiveSeconds | None = None
    environment: dict[str, str]
    """This is used only for a job that ended under version 0.1.0, which kept none."""
    dry_run: bool = False
    """With this, the answer lists the checkpoint folders that the user has named."""


class Update(JobChange, tag="update"):
    """This changes a job's tier, time limit or deadline."""

    tier: str | None = None
    time_limit: PositiveSeconds | None = None
    deadline: Date | UnsetType | None = UNSET
    """None drops the deadline, and the escalation with it."""
    escalate: str | UnsetType | None = UNSET


class Snooze(JobChange, tag="snooze"):
    """This keeps a job from being reclaimed as idle for so many seconds."""

    seconds: Seconds


class UsageReport(ApiRequest, tag="statement"):
    """This asks for the ledger's totals over a period, grouped by the columns in `by`."""

    since: Date
    until: Date
    by: list[Literal["team", "user", "tier", "job"]]
    prices: tuple[dict[str, Annotated[float, Meta(ge=0, le=1e9)]], str] | None = None


class DashboardLink(ApiRequest, tag="dashboard"):
    """This asks for the dashboard's address, and starts it if need be."""


class Drain(ApiRequest, tag="drain", omit_defaults=True):
    """This takes GPUs out of service, or undoes that."""

    gpus: list[int]
    drained: bool
    everything: bool = False
    start: Date | None = None
    """With this it is maintenance, and jobs have to leave by then."""
    duration: PositiveSeconds | None = None
    lead_time: PositiveSeconds | None = None
    reason: str = ""
    name: str | None = None
    """The drain to undo."""


class ChangeMig(ApiRequest, tag="change-mig"):
    """This gives some GPUs a new MIG layout."""

    change: MigChange


class Shutdown(ApiRequest, tag="shutdown"):
    """This stops the server, and leaves its jobs running."""


AnyRequest = (
    Hello
    | Submit
    | Status
    | Why
    | Watch
    | Select
    | Cancel
    | Hold
    | Requeue
    | Repeat
    | Update
    | Snooze
    | UsageReport
    | DashboardLink
    | Drain
    | ChangeMig
    | Shutdown
)


def parse_request(raw: Any) -> AnyRequest:
    try:
        request: AnyRequest = msgspec.convert(raw, AnyRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UserError(
            f"the server did not understand the request ({error}). "
            "If Giveway was upgraded, restart the server."
        ) from None
    return request
