"""This module is a client of Prometheus, which splits its queries to stay within the limits."""

import asyncio
import json
import math
import ssl
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

import aiohttp
import msgspec
from msgspec import Meta, Struct, field
from yarl import URL

from giveway._protocol.errors import UserError
from giveway._protocol.http_proxy import describe_route, proxy_for
from giveway._protocol.quoting import one_line
from giveway._protocol.secret_files import read_secret
from giveway._sources.files.http_body import read_body
from giveway._sources.telemetry.series import LABELS, MAIN_SIGNALS, MEMORY, SIGNALS, Telemetry

_TIMEOUT = 130.0
_MAX_CONCURRENT_QUERIES = 2
_MAX_CHUNK_SECONDS = 86400
_MIN_CHUNK_SECONDS = 600
_MAX_POINTS_PER_QUERY = 1000
_MOST_SPANS_ASKED_SINGLY = 3
_MAX_ANSWER_MIB = 256
_MAX_AMOUNT = 1e18
_TOO_HEAVY_ERRORS = ("too many samples", "timed out", "deadline exceeded", "err-mimir-max-")
_DROPPED = 0
"""This stands for the status of a query whose connection was closed under it."""
_TRANSIENT_STATUSES = (_DROPPED, 429, 502, 503, 504)
_RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0)
_MAX_RETRY_DELAY = 30.0
_UNAVAILABLE = 69
"""The exit code for a service that cannot be used."""
_DETAILS = ((MEMORY, "max"), *((metric, "count") for metric in MAIN_SIGNALS))

LabelledValue = tuple[dict[str, str], float]


class PrometheusAccess(NamedTuple):
    """This says where a Prometheus is, and how to connect to it."""

    url: str
    """It may hold a user and a password."""
    token_file: Path | None = None
    ca_file: Path | None = None
    labels: tuple[tuple[str, str], ...] = ()
    """Every query matches these, to pick one cluster of several."""
    headers: tuple[tuple[str, str], ...] = ()
    """Every request has these, as Mimir needs for its tenant."""


class QueryRange(NamedTuple):
    """A QueryRange is a row of `spans` spans, each `length` seconds long, that starts `since`."""

    since: int
    length: int
    spans: int

    @property
    def until(self) -> int:
        return self.since + self.length * self.spans

    def aligned(self) -> list["QueryRange"]:
        """Cover the same time with ranges that each have one span, or start on a whole multiple.

        The query frontends of Thanos and Cortex move the points of any other range back to such
        multiples. The odd parts at the ends are joined to a whole span, so that none is too short
        to hold a sample.
        """
        offset = self.since % self.length
        if not offset or not self.spans:
            return [self]
        if self.spans <= _MOST_SPANS_ASKED_SINGLY:
            starts = range(self.since, self.until, self.length)
            return [QueryRange(start, self.length, 1) for start in starts]
        first = QueryRange(self.since, 2 * self.length - offset, 1)
        middle = QueryRange(first.until, self.length, self.spans - 3)
        return [first, middle, QueryRange(middle.until, self.until - middle.until, 1)]


class _RangeSeries(Struct):
    """This is one series in the answer to a range query."""

    metric: dict[str, str]
    values: list[tuple[Annotated[float, Meta(ge=0, le=1e11)], str]]

    @property
    def points(self) -> list[tuple[float, float]]:
        return [(at, _parse_value(text)) for at, text in self.values]

    @property
    def valid_points(self) -> list[tuple[float, float]]:
        """The points whose value could be a time or a size, which a NaN could not."""
        return [(at, value) for at, value in self.points if 0 <= value <= _MAX_AMOUNT]


class _Matrix(Struct):
    """This is the `data` of the answer to a range query."""

    result: list[_RangeSeries] = []


class _Answer(Struct):
    """This is the body of an answer from Prometheus' HTTP API."""

    status: str
    data: _Matrix = field(default_factory=_Matrix)
    error: str = ""
    warnings: list[str] = []


class _QueryTooHeavy(UserError):
    """A query exceeded a limit, and may succeed over a shorter period."""


class _Response(NamedTuple):
    """This is what came back for a query."""

    status: int
    body: bytes | None
    """None if it is too large."""
    retry_after: float

    @property
    def is_transient(self) -> bool:
        """Whether the server, or a gateway before it, is busy or restarting."""
        # Prometheus itself answers 503 to a query that ran out of time, and would do so again.
        return self.status in _TRANSIENT_STATUSES and b'"errorType":"timeout"' not in (
            self.body or b""
        )


def check_access(access: PrometheusAccess) -> ssl.SSLContext:
    """Read the token and the certificates, so that a wrong file is an error at the start."""
    if access.token_file:
        _read_token(access.token_file)
        if URL(access.url).user:
            raise UserError("Prometheus takes a token or a password, not both. Leave one out.")
    try:
        return ssl.create_default_context(cafile=access.ca_file)
    except OSError as error:
        raise UserError(
            f"{access.ca_file}: {error.strerror}. Name a PEM file of certificates."
        ) from None


class Prometheus:
    """This is a session with one Prometheus. Use it in `async with`."""

    address: str
    """The URL without its credentials or query, fit to be shown."""

    def __init__(self, access: PrometheusAccess) -> None:
        self._access = access
        self._tls = check_access(access)
        self._url = URL(access.url)
        self.address = str(self._url.with_user(None).with_query(None))
        self.warnings: list[str] = []
        """What it has warned of, such as that a part of the data could not be reached."""
        self._proxy = proxy_for(access.url)
        self._query_slots = asyncio.Semaphore(_MAX_CONCURRENT_QUERIES)
        self._session = aiohttp.ClientSession(
            # Some proxies close a connection after one request, without saying that they will.
            connector=aiohttp.TCPConnector(force_close=self._proxy is not None),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT, sock_connect=10),
        )

    async def __aenter__(self) -> "Prometheus":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def read(self, *ranges: QueryRange, in_full: bool = False) -> Telemetry:
        """Read DCGM's signals, and with `in_full` the memory and the number of samples too.

        If any query fails, so does this, since the missing signal could be the busy one.
        """
        queries = [(metric, "max") for metric in SIGNALS]
        queries += [(metric, "avg") for metric in MAIN_SIGNALS]
        if in_full:
            queries += _DETAILS
        telemetry = Telemetry([])
        self.warnings = telemetry.warnings
        return await self._read(telemetry, queries, ranges)

    async def read_peaks(self, period: QueryRange) -> Telemetry:
        """Read all but the means. Any warnings are added to those that the session has."""
        queries = [*((metric, "max") for metric in SIGNALS), *_DETAILS]
        return await self._read(Telemetry([]), queries, [period])

    async def _read(
        self, telemetry: Telemetry, queries: list[tuple[str, str]], ranges: Iterable[QueryRange]
    ) -> Telemetry:
        try:
            async with asyncio.TaskGroup() as tasks:
                for period in (part for whole in ranges for part in whole.aligned()):
                    first_span = len(telemetry.spans)
                    starts = range(period.since, period.until, period.length)
                    telemetry.spans += [(start, start + period.length) for start in starts]
                    for metric, aggregate in queries:
                        reading = self._read_into(telemetry, first_span, period, metric, aggregate)
                        tasks.create_task(reading)
        except* UserError as errors:
            raise errors.exceptions[0] from None
        return telemetry

    async def query_in_chunks(
        self, query: Callable[[int], str], since: int, until: int
    ) -> list[LabelledValue]:
        """Evaluate a query at the end of each chunk of a period, and return all, oldest first.

        `query` is given the chunk's length in seconds. A chunk that is too heavy is halved.
        """
        results: list[LabelledValue] = []
        length = _MAX_CHUNK_SECONDS
        while since < until:
            chunk = QueryRange(since, min(length, until - since), 1)
            try:
                answer = await self._query(query(chunk.length), chunk)
            except _QueryTooHeavy:
                length = chunk.length // 2
                if length < _MIN_CHUNK_SECONDS:
                    raise
                continue
            for series in answer.data.result:
                if points := series.valid_points:
                    _, value = points[-1]
                    results.append((series.metric, value))
            since = chunk.until
        return results

    async def query_hourly(self, query: str, since: int, until: int) -> dict[float, float]:
        """Return the value of a query with one series, by time. The last hour ends at `until`."""
        hours = max(1, (until - since) // 3600)
        values: dict[float, float] = {}
        for period in QueryRange(until - hours * 3600, 3600, hours).aligned():
            answer = await self._query(query, period)
            for series in answer.data.result:
                values.update(series.valid_points)
        return values

    def selector(self, metric: str, *matchers: str) -> str:
        """Return PromQL that selects a metric, in this cluster only."""
        in_cluster = [
            f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in self._access.labels
        ]
        return f"{metric}{{{','.join([*matchers, *in_cluster])}}}"

    async def _read_into(
        self, telemetry: Telemetry, first_span: int, period: QueryRange, metric: str, aggregate: str
    ) -> None:
        """Add the max, avg or count of one metric to each of a period's spans."""
        # A function of a range sees only real samples, where a plain query would repeat old ones.
        over_time = f"{aggregate}_over_time({self.selector(metric)}[{period.length}s])"
        query = f"max by ({','.join(LABELS)}) ({over_time})"
        spans_per_query = min(max(1, _MAX_CHUNK_SECONDS // period.length), _MAX_POINTS_PER_QUERY)
        done = 0
        while done < period.spans:
            count = min(spans_per_query, period.spans - done)
            chunk = QueryRange(period.since + done * period.length, period.length, count)
            try:
                answer = await self._query(query, chunk)
            except _QueryTooHeavy:
                if count == 1:
                    raise
                spans_per_query = count // 2
                continue
            for result in answer.data.result:
                series = telemetry.series_for(result.metric)
                if series is None:
                    continue
                for at, value in result.points:
                    # A point is at the end of the span that it sums up.
                    span = round((at - period.since) / period.length) - 1
                    if 0 <= span < period.spans:
                        series.add(first_span + span, metric, aggregate, value)
            done += count

    async def _query(self, query: str, period: QueryRange) -> _Answer:
        response = await self._post(query, period)
        for delay in _RETRY_DELAYS:
            if not response.is_transient:
                break
            await asyncio.sleep(max(delay, response.retry_after))
            response = await self._post(query, period)
        answer = self._decode(response)
        for text in answer.warnings:
            warning = f"Prometheus warns: {one_line(text[:200])}"
            if warning not in self.warnings:
                self.warnings.append(warning)
        return answer

    def _decode(self, response: _Response) -> _Answer:
        status = response.status
        body = response.body
        if response.is_transient:
            # A gateway that keeps timing out may pass a query over a shorter period.
            kind = _QueryTooHeavy if status == 504 else UserError
            fault = "closing the connection" if status == _DROPPED else f"answering {status}"
            raise self._error(f"it keeps {fault}", "Check the address, or try again later.", kind)
        if body is None:
            cause = f"its answer is larger than {_MAX_ANSWER_MIB} MiB"
            raise self._error(cause, "Narrow it with --prometheus-label.", _QueryTooHeavy)
        if status in (401, 403):
            advice = "Give --prometheus-token-file, or USER:PASSWORD@ in the URL."
            if b"no org id" in body:
                advice = "Name your tenant with --prometheus-header X-Scope-OrgID=TENANT."
            raise self._error(f"it refuses these credentials ({status})", advice)
        try:
            answer = msgspec.json.decode(body, type=_Answer)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            advice = "Give the URL under which /api/v1 is found."
            raise self._error(f"its answer ({status}) is not Prometheus' own", advice) from None
        if answer.status != "success":
            is_too_heavy = any(words in answer.error for words in _TOO_HEAVY_ERRORS)
            kind = _QueryTooHeavy if is_too_heavy else UserError
            raise self._error(answer.error[:300], "Check Prometheus' log and limits.", kind)
        return answer

    async def _post(self, query: str, period: QueryRange) -> _Response:
        form = {
            "query": query,
            "start": str(period.since + period.length),
            "end": str(period.until),
            # A single point needs no step, and any time is a multiple of 1.
            "step": str(period.length if period.spans > 1 else 1),
        }
        try:
            async with (
                self._query_slots,
                self._session.post(
                    (self._url / "api/v1/query_range").with_query(self._url.query),
                    data=form,
                    headers=self._headers(),
                    ssl=self._tls,
                    proxy=self._proxy,
                    allow_redirects=False,
                ) as response,
            ):
                body = await read_body(response, _MAX_ANSWER_MIB << 20)
                seconds = response.headers.get("Retry-After", "")
                retry_after = min(float(seconds), _MAX_RETRY_DELAY) if seconds.isdecimal() else 0
                return _Response(response.status, body, retry_after)
        except aiohttp.ClientHttpProxyError as error:
            raise self._error(f"the proxy answers {error.status}", "Check HTTPS_PROXY.") from None
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "it is not trusted")
            raise self._error(f"its certificate fails: {cause}", "Give --prometheus-ca.") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if _is_dropped_connection(error):
                return _Response(_DROPPED, b"", retry_after=0)
            cause = str(error) if isinstance(error, OSError) else type(error).__name__
            raise self._error(cause or "no answer came in time", "Check the address.") from None

    def _headers(self) -> dict[str, str]:
        headers = dict(self._access.headers)
        # The token is read for each query, since Kubernetes renews a projected one.
        if token_file := self._access.token_file:
            headers["Authorization"] = f"Bearer {_read_token(token_file)}"
        return headers

    def _error(self, cause: str, advice: str, kind: type[UserError] = UserError) -> UserError:
        route = self.address + describe_route(self._proxy)
        message = f"cannot read Prometheus at {route}: {one_line(cause)}. {advice}"
        return kind(message, _UNAVAILABLE)


def _is_dropped_connection(error: Exception) -> bool:
    dropped = aiohttp.ServerDisconnectedError | aiohttp.ClientOSError | aiohttp.ClientPayloadError
    return isinstance(error, dropped) and not isinstance(error, aiohttp.ClientConnectorError)


def _parse_value(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _read_token(path: Path) -> str:
    try:
        token = read_secret(path).decode("ascii", errors="replace").strip()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Name a file that holds the token.") from None
    if not (token and token.isascii() and token.isprintable()):
        raise UserError(f"{path} does not hold a token on one line. Name a file that does.")
    return token
