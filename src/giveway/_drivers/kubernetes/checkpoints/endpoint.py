"""This module takes pods' reports of their checkpoints, over HTTP.

A pod proves who it is with a projected service account token, so it needs no rights in the cluster.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from aiohttp import web
from msgspec import Struct, field

from giveway._drivers.kubernetes.checkpoints.token_reviews import TokenReviewCache
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.checkpoint_stats import ends_grace, record_with_report
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.api import Api, ApiError
from giveway._protocol.save_report import MAX_REPORT_BYTES, SaveReport

log = logging.getLogger(__name__)

AUDIENCE = "giveway"

_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_POD_NAME = "authentication.kubernetes.io/pod-name"
_POD_UID = "authentication.kubernetes.io/pod-uid"
_MAX_REVIEWS_IN_FLIGHT = 8
_MAX_REVIEWS_WAITING = 2000
_BODY_TIMEOUT = 10.0
# Each report that is accepted causes a write to the pod.
_MIN_REPORT_INTERVAL = 2.0


class _UserInfo(Struct):
    """This says whose a token is."""

    username: str = ""
    extra: dict[str, list[str]] = {}


class _TokenReviewStatus(Struct):
    """This is what the API server makes of a token."""

    authenticated: bool = False
    audiences: list[str] = []
    user: _UserInfo = field(default_factory=_UserInfo)

    @property
    def identifies_a_pod(self) -> bool:
        # An authenticator that knows nothing of audiences would pass any token.
        return self.authenticated and AUDIENCE in self.audiences and _POD_UID in self.user.extra

    @property
    def pod_id(self) -> str:
        namespace, _, _ = self.user.username.removeprefix("system:serviceaccount:").partition(":")
        name = "".join(self.user.extra.get(_POD_NAME, ()))
        return f"{namespace}/{name}"


class _TokenReview(Struct):
    """This is the API server's answer to a TokenReview."""

    status: _TokenReviewStatus = field(default_factory=_TokenReviewStatus)


class _Leader(NamedTuple):
    """This is what the endpoint needs of the present term."""

    api: Api
    driver: KubernetesDriver


class CheckpointEndpoint:
    """This serves /v1/watching and /v1/saved. A replica that is not the leader answers 503."""

    def __init__(self, url: str | None) -> None:
        self.url = url
        """Where pods reach it, if they can."""
        self._leader: _Leader | None = None
        self._reviews = TokenReviewCache[_TokenReviewStatus]()
        self._review_limit = asyncio.Semaphore(_MAX_REVIEWS_IN_FLIGHT)
        self._reviews_waiting = 0
        self._last_error: str | None = None

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_REPORT_BYTES)
        application.router.add_post("/v1/watching", self._watching)
        application.router.add_post("/v1/saved", self._saved)
        return application

    @contextlib.contextmanager
    def serving(self, api: Api, driver: KubernetesDriver) -> Iterator[None]:
        """Accept reports for one term's driver."""
        self._leader = _Leader(api, driver)
        try:
            yield
        finally:
            self._leader = None

    async def _watching(self, request: web.Request) -> web.Response:
        """Note that a pod watches for notice, and will report its checkpoints."""
        driver, info = await self._authenticate(request)
        if not info.bound_record.has_reported:
            driver.recorder.update_records([info], has_reported=True)
        return web.Response(status=204)

    async def _saved(self, request: web.Request) -> web.Response:
        """Note that a pod has finished a checkpoint."""
        report = await _read_report(request)
        driver, info = await self._authenticate(request)
        now = driver.clock.now()
        if ends_grace(info, report, now):
            if info.bound_record.saved_on_notice:
                return web.Response(status=204)
        elif now - info.reported_at < _MIN_REPORT_INTERVAL:
            raise web.HTTPTooManyRequests(
                text=f"send at most one report every {_MIN_REPORT_INTERVAL:g} s.\n"
            )
        info.record = record_with_report(info, report, now)
        info.reported_at = now
        driver.pods.mark_dirty(info.group)
        return web.Response(status=204)

    async def _authenticate(self, request: web.Request) -> tuple[KubernetesDriver, PodInfo]:
        """Return the pod that sent a request, or raise the HTTP error to answer with."""
        token = _bearer_token(request)
        leader = self._leader
        if leader is None or not leader.driver.loop.steps:
            raise web.HTTPServiceUnavailable(text="this replica is not the leader. Try another.\n")
        review = await self._cached_review(leader, token, request.remote or "")
        if leader is not self._leader:
            raise web.HTTPServiceUnavailable(text="this replica has lost the lease. Try another.\n")
        if not review.identifies_a_pod:
            raise web.HTTPUnauthorized(
                text=f"the token must be a live pod's own, projected with audience: {AUDIENCE}\n"
            )
        # A cached review may have outlived its pod, so the pod is looked up each time.
        info = leader.driver.pods.by_id.get(review.pod_id)
        if not info or not info.record or [info.pod.metadata.uid] != review.user.extra[_POD_UID]:
            raise web.HTTPNotFound(text="that pod is not one that Giveway has started.\n")
        return leader.driver, info

    async def _cached_review(self, leader: _Leader, token: str, address: str) -> _TokenReviewStatus:
        if review := self._reviews.get(token, time.monotonic()):
            return review
        if not self._reviews.charge(address, time.monotonic()):
            raise web.HTTPTooManyRequests(text="too many tokens from this address. Try again.\n")
        review = await self._review(leader, token)
        if review.identifies_a_pod:
            self._reviews.accept(token, review, address, time.monotonic())
        return review

    async def _review(self, leader: _Leader, token: str) -> _TokenReviewStatus:
        if self._reviews_waiting >= _MAX_REVIEWS_WAITING:
            raise web.HTTPTooManyRequests(text="too many reports are waiting. Try again.\n")
        self._reviews_waiting += 1
        try:
            async with self._review_limit:
                if leader is not self._leader:
                    return _TokenReviewStatus()
                body = {"spec": {"token": token, "audiences": [AUDIENCE]}}
                answer = await leader.api.create(_TOKEN_REVIEWS, body)
                return msgspec.json.decode(answer, type=_TokenReview).status
        except ApiError as error:
            if not error.is_transient and self._last_error != str(error):
                self._last_error = str(error)
                log.warning("cannot check a pod's token, so its report is refused: %s", error)
            raise web.HTTPServiceUnavailable(text="the token cannot be checked now.\n") from None
        finally:
            self._reviews_waiting -= 1


async def _read_report(request: web.Request) -> SaveReport:
    try:
        async with asyncio.timeout(_BODY_TIMEOUT):
            return SaveReport.decode(await request.read())
    except TimeoutError:
        raise web.HTTPRequestTimeout(text="the report's body did not arrive in time.\n") from None
    except ValueError as error:
        raise web.HTTPBadRequest(text=f"{error}.\n") from None


def _bearer_token(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip() or not token.isascii():
        raise web.HTTPUnauthorized(text="send the pod's token: Authorization: Bearer TOKEN\n")
    return token.strip()
