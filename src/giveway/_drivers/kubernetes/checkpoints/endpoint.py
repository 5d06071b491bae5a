"""Taking pods' reports of their checkpoints. A pod proves who it is, and needs no rights."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

import msgspec
from aiohttp import web
from msgspec import Struct, field

from giveway._drivers.kubernetes.checkpoints.token_reviews import TokenReviewCache
from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.sync import checkpoint_stats
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.api import Api, ApiError
from giveway._protocol.save_report import MAX_REPORT_BYTES, SaveReport

log = logging.getLogger(__name__)

AUDIENCE = "giveway"

_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_POD_NAME, _POD_UID = (f"authentication.kubernetes.io/pod-{key}" for key in ("name", "uid"))
_REVIEWS_AT_ONCE, _MOST_WAITING = 8, 2000
_BODY_WITHIN = 10.0
# Each one that is taken is a write to the pod.
_ROUTINE_SAVES_APART = 2.0


class _User(Struct):
    username: str = ""
    extra: dict[str, list[str]] = {}


class _Verdict(Struct):
    authenticated: bool = False
    audiences: list[str] = []
    user: _User = field(default_factory=_User)

    @property
    def is_of_a_pod(self) -> bool:
        """An authenticator that knows nothing of audiences would pass any token."""
        return self.authenticated and AUDIENCE in self.audiences and _POD_UID in self.user.extra


class _Review(Struct):
    status: _Verdict = field(default_factory=_Verdict)


class CheckpointEndpoint:
    """`url` is where pods reach it. A replica that does not lead answers 503."""

    def __init__(self, url: str | None) -> None:
        self.url = url
        self._leader: tuple[Api, Driver] | None = None
        self._lane, self._waiting = asyncio.Semaphore(_REVIEWS_AT_ONCE), 0
        self._guard = TokenReviewCache[_Verdict]()
        self._trouble: str | None = None

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_REPORT_BYTES)
        application.router.add_post("/v1/watching", self._watching)
        application.router.add_post("/v1/saved", self._saved)
        return application

    @contextlib.contextmanager
    def open_for(self, api: Api, driver: Driver) -> Iterator[None]:
        self._leader = (api, driver)
        try:
            yield
        finally:
            self._leader = None

    async def _watching(self, request: web.Request) -> web.Response:
        driver, member = await self._sender(request)
        if not member.sealed.reports:
            driver.amend([member], reports=True)
        return web.Response(status=204)

    async def _saved(self, request: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(_BODY_WITHIN):
                report = SaveReport.decode(await request.read())
        except TimeoutError:
            raise web.HTTPRequestTimeout(text="the report did not come whole.\n") from None
        except ValueError as error:
            raise web.HTTPBadRequest(text=f"{error}.\n") from None
        driver, member = await self._sender(request)
        record, now = member.sealed, driver.clock.now()
        if checkpoint_stats.ends_its_grace(member, report, now):
            if record.saved_on_notice:
                return web.Response(status=204)
        elif now - member.reported_at < _ROUTINE_SAVES_APART:
            raise web.HTTPTooManyRequests(
                text=f"report every {_ROUTINE_SAVES_APART:g} s at most.\n"
            )
        member.record, member.reported_at = checkpoint_stats.with_report(member, report, now), now
        driver.roster.touch(member.group)
        return web.Response(status=204)

    async def _sender(self, request: web.Request) -> tuple[Driver, PodInfo]:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token.strip() or not token.isascii():
            raise web.HTTPUnauthorized(text="send the pod's token: Authorization: Bearer TOKEN\n")
        if (leader := self._leader) is None or not leader[1].loop.steps:
            raise web.HTTPServiceUnavailable(text="this replica does not lead. Try another.\n")
        api, driver = leader
        verdict = await self._verdict(api, token.strip(), request.remote or "")
        if leader is not self._leader:
            raise web.HTTPServiceUnavailable(text="this replica leads no more. Try another.\n")
        extra = verdict.user.extra
        if not verdict.is_of_a_pod:
            raise web.HTTPUnauthorized(
                text=f"the token must be a live pod's own, projected with audience: {AUDIENCE}\n"
            )
        namespace = verdict.user.username.removeprefix("system:serviceaccount:").partition(":")[0]
        member = driver.roster.members.get(f"{namespace}/{''.join(extra.get(_POD_NAME, ()))}")
        if not member or not member.record or [member.pod.metadata.uid] != extra[_POD_UID]:
            raise web.HTTPNotFound(text="that pod is not one that Giveway has started.\n")
        return driver, member

    async def _verdict(self, api: Api, token: str, address: str) -> _Verdict:
        """One that is remembered outlives no pod, since the roster is asked each time."""
        if verdict := self._guard.known(token, time.monotonic()):
            return verdict
        if not self._guard.charge(address, time.monotonic()):
            raise web.HTTPTooManyRequests(text="too many tokens from this address. Try again.\n")
        verdict = await self._review(api, token)
        if verdict.is_of_a_pod:
            self._guard.passed(token, verdict, address, time.monotonic())
        return verdict

    async def _review(self, api: Api, token: str) -> _Verdict:
        if self._waiting >= _MOST_WAITING:
            raise web.HTTPTooManyRequests(text="too many reports are waiting. Try again.\n")
        self._waiting += 1
        try:
            async with self._lane:
                if self._leader is None or self._leader[0] is not api:
                    return _Verdict()
                body = {"spec": {"token": token, "audiences": [AUDIENCE]}}
                return msgspec.json.decode(await api.create(_REVIEWS, body), type=_Review).status
        except ApiError as error:
            if not error.is_transient and self._trouble != str(error):
                self._trouble = str(error)
                log.warning("cannot check a pod's token, so its report is not taken: %s", error)
            raise web.HTTPServiceUnavailable(text="the token cannot be checked now.\n") from None
        finally:
            self._waiting -= 1
