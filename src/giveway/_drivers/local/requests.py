"""What a client may send. On a shared machine, none of it can be trusted."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from giveway._protocol.errors import UserError
from giveway._protocol.units import LONGEST_DURATION

Seconds = Annotated[float, Meta(ge=0, le=LONGEST_DURATION)]
Span = Annotated[float, Meta(gt=0, le=LONGEST_DURATION)]
Amount = Annotated[int, Meta(ge=0, le=10**12)]

_LONGEST_NAME = 100


class ApiRequest(Struct, tag_field="operation", forbid_unknown_fields=True):
    def __post_init__(self) -> None:
        # Names are shown on other people's terminals.
        fields = ("job", "name", "team", "tier", "token", "mig")
        texts = [(field, getattr(self, field, None)) for field in fields]
        for field, text in texts + [("model", name) for name in getattr(self, "gpu_models", ())]:
            if text is not None and not (text.isprintable() and 0 < len(text) <= _LONGEST_NAME):
                raise UserError(
                    f"{text[:_LONGEST_NAME]!r} is not a usable {field}. "
                    f"Use 1 to {_LONGEST_NAME} printable characters."
                )


class Hello(ApiRequest, tag="hello"):
    pass


class Submit(ApiRequest, tag="submit", kw_only=True):
    token: str
    command: Annotated[list[str], Meta(min_length=1)]
    folder: str
    environment: dict[str, str]
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    gpus: Amount | None = None
    most_gpus: Amount | None = None
    gpu_share: Annotated[int, Meta(ge=1, le=1000)] | None = None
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
    time_limit: Span | None = None
    interactive: bool = False
    requeue: bool = True
    serving: bool = False


class Status(ApiRequest, tag="status"):
    all: bool = False


class Why(ApiRequest, tag="why"):
    job: str


class Watch(ApiRequest, tag="watch"):
    """Answered once the job differs from the `revision` seen, or after `within` seconds."""

    job: str
    revision: str = ""
    within: Annotated[float, Meta(ge=0, le=60)] = 0
    for_output: bool = False


class Cancel(ApiRequest, tag="cancel"):
    job: str


class Update(ApiRequest, tag="update"):
    job: str
    tier: str | None = None
    time_limit: Span | None = None


class Snooze(ApiRequest, tag="snooze"):
    job: str
    seconds: Seconds


class Statement(ApiRequest, tag="statement"):
    since: Annotated[float, Meta(ge=0, le=1e11)]
    until: Annotated[float, Meta(ge=0, le=1e11)]
    by: list[Literal["team", "user", "tier"]]
    prices: tuple[dict[str, Annotated[float, Meta(ge=0, le=1e9)]], str] | None = None


class DashboardLink(ApiRequest, tag="dashboard"):
    pass


class Drain(ApiRequest, tag="drain"):
    gpus: list[int]
    drained: bool


class Shutdown(ApiRequest, tag="shutdown"):
    pass


AnyRequest = (
    Hello
    | Submit
    | Status
    | Why
    | Watch
    | Cancel
    | Update
    | Snooze
    | Statement
    | DashboardLink
    | Drain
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
