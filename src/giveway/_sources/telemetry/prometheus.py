"""Asking Prometheus, in pieces that stay within its limits."""

import asyncio
import json
import math
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import aiohttp
import msgspec
from msgspec import Meta, Struct, field
from yarl import URL

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line
from giveway._protocol.secret_files import read_secret
from giveway._sources.files.http_body import read_body
from giveway._sources.telemetry.series import LABELS, MAIN_SIGNALS, MEMORY, SIGNALS, Telemetry

_ANSWER_WITHIN = 130.0
_AT_ONCE = 2
_LONGEST_PIECE = 86400
_SHORTEST_PIECE = 600
_MOST_POINTS = 1000
_LARGEST_ANSWER_MIB = 256
_LARGEST_AMOUNT = 1e18
_TOO_HEAVY = ("too many samples", "timed out", "deadline exceeded")


class PrometheusAccess(NamedTuple):
    """`url` may hold a user and a password. `labels` pick one cluster of several."""

    url: str
    token_file: Path | None = None
    authority: Path | None = None
    labels: tuple[tuple[str, str], ...] = ()


class QueryRange(NamedTuple):
    """So many spans of `length` seconds each, from `since`."""

    since: int
    length: int
    spans: int

    @property
    def until(self) -> int:
        return self.since + self.length * self.spans


class _Series(Struct):
    metric: dict[str, str]
    values: list[tuple[Annotated[float, Meta(ge=0, le=1e11)], str]]

    @property
    def points(self) -> list[tuple[float, float]]:
        return [(at, _number(text)) for at, text in self.values]

    @property
    def amounts(self) -> list[tuple[float, float]]:
        """Without what no time or size can be, such as the NaN of a division by 0."""
        return [(at, value) for at, value in self.points if 0 <= value <= _LARGEST_AMOUNT]


class _Matrix(Struct):
    result: list[_Series] = []


class _Answer(Struct):
    status: str
    data: _Matrix = field(default_factory=_Matrix)
    error: str = ""
    warnings: list[str] = []


class _TooHeavy(UserError):
    pass


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def check_access(access: PrometheusAccess) -> ssl.SSLContext:
    """So that a wrong file is an error at the start."""
    if access.token_file:
        _token(access.token_file)
        if URL(access.url).user:
            raise UserError("Prometheus takes a token or a password, not both. Leave one out.")
    try:
        return ssl.create_default_context(cafile=access.authority)
    except OSError as error:
        raise UserError(
            f"{access.authority}: {error.strerror}. Name a PEM file of certificates."
        ) from None


def _token(path: Path) -> str:
    """Read for each query, since a projected token is renewed."""
    try:
        token = read_secret(path).decode("ascii", errors="replace").strip()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Name a file that holds the token.") from None
    if not (token and token.isascii() and token.isprintable()):
        raise UserError(f"{path} does not hold a token on one line. Name a file that does.")
    return token


class Prometheus:
    def __init__(self, access: PrometheusAccess) -> None:
        self._access, self._tls = access, check_access(access)
        self._url = URL(access.url)
        self.address = str(self._url.with_user(None).with_query(None))
        self._lane = asyncio.Semaphore(_AT_ONCE)
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=_ANSWER_WITHIN, sock_connect=10)
        )

    async def __aenter__(self) -> "Prometheus":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def read(self, *stretches: QueryRange, in_full: bool = False) -> Telemetry:
        """All of it or an error, since the missing signal could be the busy one."""
        telemetry = Telemetry([])
        wanted = [(name, "max") for name in SIGNALS] + [(name, "avg") for name in MAIN_SIGNALS]
        wanted += [(MEMORY, "max"), *((name, "count") for name in MAIN_SIGNALS)] * in_full
        try:
            async with asyncio.TaskGroup() as tasks:
                for steps in stretches:
                    first, starts = (
                        len(telemetry.spans),
                        range(steps.since, steps.until, steps.length),
                    )
                    telemetry.spans += [(start, start + steps.length) for start in starts]
                    for name, summary in wanted:
                        tasks.create_task(self._fill(telemetry, first, steps, name, summary))
        except* UserError as errors:
            raise errors.exceptions[0] from None
        return telemetry

    async def over(
        self, query: Callable[[int], str], since: int, until: int
    ) -> list[tuple[dict[str, str], float]]:
        """The values of a query for each piece of a period, oldest first. It is told the length."""
        found: list[tuple[dict[str, str], float]] = []
        length = _LONGEST_PIECE
        while since < until:
            piece = QueryRange(since, min(length, until - since), 1)
            try:
                answer = await self._ask(query(piece.length), piece)
            except _TooHeavy:
                if (length := piece.length // 2) < _SHORTEST_PIECE:
                    raise
                continue
            found += ((s.metric, last) for s in answer.data.result for _, last in s.amounts[-1:])
            since = piece.until
        return found

    async def each_hour(self, query: str, since: int, until: int) -> dict[float, float]:
        """The one series of a query, by time. The last hour ends at `until`."""
        hours = max(1, (until - since) // 3600)
        answer = await self._ask(query, QueryRange(until - hours * 3600, 3600, hours))
        return dict(pair for series in answer.data.result for pair in series.amounts)

    def selector(self, name: str, *matchers: str) -> str:
        picked = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in self._access.labels)
        return f"{name}{{{','.join([*matchers, *picked])}}}"

    async def _fill(
        self, telemetry: Telemetry, first: int, steps: QueryRange, name: str, summary: str
    ) -> None:
        # A function of a range sees only real samples, where a plain query would repeat old ones.
        over_time = f"{summary}_over_time({self.selector(name)}[{steps.length}s])"
        query = f"max by ({','.join(LABELS)}) ({over_time})"
        done, at_once = 0, min(max(1, _LONGEST_PIECE // steps.length), _MOST_POINTS)
        while done < steps.spans:
            count = min(at_once, steps.spans - done)
            piece = QueryRange(steps.since + done * steps.length, steps.length, count)
            try:
                answer = await self._ask(query, piece)
            except _TooHeavy:
                if count == 1:
                    raise
                at_once = count // 2
                continue
            for warning in answer.warnings:
                if (
                    said := f"Prometheus warns: {one_line(warning[:200])}"
                ) not in telemetry.warnings:
                    telemetry.warnings.append(said)
            for series in answer.data.result:
                track = telemetry.series_for(series.metric)
                for at, value in series.points:
                    span = round((at - steps.since) / steps.length) - 1
                    if track and 0 <= span < steps.spans:
                        track.add(first + span, name, summary, value)
            done += count

    async def _post(self, query: str, piece: QueryRange) -> tuple[int, bytes | None]:
        form = {"start": piece.since + piece.length, "end": piece.until, "step": piece.length}
        token_file = self._access.token_file
        try:
            async with (
                self._lane,
                self._session.post(
                    (self._url / "api/v1/query_range").with_query(self._url.query),
                    data={"query": query} | {key: str(value) for key, value in form.items()},
                    headers={"Authorization": f"Bearer {_token(token_file)}"} if token_file else {},
                    ssl=self._tls,
                    allow_redirects=False,
                ) as response,
            ):
                return response.status, await read_body(response, _LARGEST_ANSWER_MIB << 20)
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "it is not trusted")
            raise self._error(f"its certificate fails: {cause}", "Give --prometheus-ca.") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = str(error) if isinstance(error, OSError) else type(error).__name__
            raise self._error(cause or "no answer came in time", "Check the address.") from None

    async def _ask(self, query: str, piece: QueryRange) -> _Answer:
        status, content = await self._post(query, piece)
        if content is None:
            cause = f"its answer is larger than {_LARGEST_ANSWER_MIB} MiB"
            raise _TooHeavy(str(self._error(cause, "Narrow it with --prometheus-label.")), 69)
        if status in (401, 403):
            mend = "Give --prometheus-token-file, or USER:PASSWORD@ in the URL."
            raise self._error(f"it refuses these credentials ({status})", mend)
        try:
            answer = msgspec.json.decode(content, type=_Answer)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            mend = "Give the URL under which /api/v1 is found."
            raise self._error(f"its answer ({status}) is not Prometheus' own", mend) from None
        if answer.status != "success":
            failure = self._error(answer.error[:300], "Check Prometheus' log and limits.")
            heavy = any(words in answer.error for words in _TOO_HEAVY)
            raise _TooHeavy(str(failure), failure.exit_code) if heavy else failure
        return answer

    def _error(self, cause: str, mend: str) -> UserError:
        return UserError(f"cannot read Prometheus at {self.address}: {one_line(cause)}. {mend}", 69)
