"""This module elects one leader among the replicas, by means of a Lease object."""

import asyncio
import logging
import threading
import time
from datetime import UTC, datetime
from typing import Any

from giveway._kube.client.api import Api, ApiError, WriteGuard
from giveway._kube.client.credentials import Credentials
from giveway._kube.stored.status import LEASE, lease_path, new_identity

log = logging.getLogger(__name__)

# These are fractions of the lease's duration. Its last third is for writes in flight to end.
_RENEW_EVERY = 2 / 15
_WRITE_FOR = 2 / 3

_POLL_EVERY = 0.05


class LeaderElector(threading.Thread):
    """An elector acquires the lease and renews it.

    It has a thread of its own, so that a long scheduling step cannot make it miss a renewal.
    """

    def __init__(self, credentials: Credentials, namespace: str, duration: int) -> None:
        super().__init__(name="lease", daemon=True)
        self.identity = new_identity()
        self.term: int | None = None
        """None unless we lead. It is a new number whenever another may have led in between."""
        self.has_reached_lease = False
        """Whether any attempt has gone without an error."""
        self.error: ApiError | None = None
        """The latest error, until an attempt succeeds."""
        self._credentials = credentials
        self._namespace = namespace
        self._path = f"{lease_path(namespace)}/{LEASE}"
        self._duration = duration
        self._request_timeout = duration * (1 - _WRITE_FOR)
        self._terms_begun = 0
        self._renewed_at = 0.0
        self._observed_spec: dict[str, Any] | None = None
        self._observed_at = 0.0
        """When the lease was last seen to change, by our own monotonic clock."""
        self._stopping = threading.Event()
        self._release_on_stop = False

    def write_guard(self, term: int) -> WriteGuard:
        """Return a guard that holds back any write which could land after this term has ended."""

        async def wait_until_safe() -> float:
            while True:
                age = time.monotonic() - self._renewed_at
                if self.term == term and age < self._duration * _WRITE_FOR:
                    return self._duration - age
                await asyncio.sleep(_POLL_EVERY)

        return wait_until_safe

    async def stop(self, *, release: bool) -> None:
        """End the thread. `release` lets the next leader start at once, so no write may be open."""
        self._release_on_stop = release
        self._stopping.set()
        await asyncio.to_thread(self.join, self._request_timeout)

    def run(self) -> None:
        asyncio.run(self._run())

    async def _run(self) -> None:
        async def allow_any_write() -> float:
            return self._request_timeout

        async with Api(self._credentials, allow_any_write) as api:
            while not self._stopping.is_set():
                await self._attempt(api, release=False)
                await asyncio.to_thread(self._stopping.wait, self._duration * _RENEW_EVERY)
            if self._release_on_stop and self.term:
                await self._attempt(api, release=True)

    async def _attempt(self, api: Api, *, release: bool) -> None:
        try:
            lease = await api.find(self._path, self._request_timeout)
            if release:
                await self._release(api, lease)
            else:
                await self._acquire_or_renew(api, lease)
        except ApiError as error:
            if error.status == 409:
                return  # Another replica wrote first.
            if self.error is None and self.has_reached_lease:
                log.warning("cannot reach the lease: %s", error)
            self.error = error
        else:
            self.has_reached_lease = True
            self.error = None

    async def _acquire_or_renew(self, api: Api, lease: dict[str, Any] | None) -> None:
        began_at = time.monotonic()
        spec = _spec_of(lease)
        if spec != self._observed_spec:
            self._observed_spec = spec
            self._observed_at = began_at
        timestamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        new_spec = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self._duration,
            "renewTime": timestamp,
        }
        holder = spec.get("holderIdentity")
        if holder != self.identity:
            self.term = None
            # The holder's clock may differ from ours, so its renewTime is not trusted.
            duration = spec.get("leaseDurationSeconds") or self._duration
            if holder and began_at < self._observed_at + duration:
                return
            new_spec["acquireTime"] = timestamp
            new_spec["leaseTransitions"] = spec.get("leaseTransitions", 0) + 1
        if lease:
            await self._update(api, lease, new_spec)
        else:
            await self._create(api, new_spec)
        self._renewed_at = began_at
        if self.term is None:
            self._terms_begun += 1
            self.term = self._terms_begun

    async def _release(self, api: Api, lease: dict[str, Any] | None) -> None:
        self.term = None
        if lease and _spec_of(lease).get("holderIdentity") == self.identity:
            await self._update(api, lease, {"holderIdentity": None})

    async def _update(self, api: Api, lease: dict[str, Any], spec: dict[str, Any]) -> None:
        version = {"resourceVersion": lease["metadata"]["resourceVersion"]}
        await api.patch(self._path, {"metadata": version, "spec": spec})

    async def _create(self, api: Api, spec: dict[str, Any]) -> None:
        """Create the lease, and its namespace if that is missing."""
        body = {"metadata": {"name": LEASE}, "spec": spec}
        try:
            await api.send("POST", lease_path(self._namespace), body)
        except ApiError as error:
            if error.status != 404:
                raise
            await api.send("POST", "/api/v1/namespaces", {"metadata": {"name": self._namespace}})
            await api.send("POST", lease_path(self._namespace), body)


def _spec_of(lease: dict[str, Any] | None) -> dict[str, Any]:
    return (lease or {}).get("spec") or {}
