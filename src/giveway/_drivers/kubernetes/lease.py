"""Leader election. It has its own thread, so that a long round of scheduling cannot lose it."""

import asyncio
import logging
import os
import socket
import threading
import time
from datetime import UTC, datetime
from typing import Any

from giveway._kube.client.api import Api, ApiError, WriteGuard
from giveway._kube.client.credentials import Credentials
from giveway._kube.stored.status import LEASE, lease_path

log = logging.getLogger(__name__)

# As shares of the lease's duration. The last third is for writes in flight to end.
_RENEW_EVERY, _WRITE_FOR = 2 / 15, 2 / 3
_LOOK_EVERY = 0.05


class Lease(threading.Thread):
    def __init__(self, credentials: Credentials, namespace: str, duration: int) -> None:
        super().__init__(name="lease", daemon=True)
        self._credentials, self._namespace, self._duration = credentials, namespace, duration
        self.identity = f"{socket.gethostname()}_{os.urandom(4).hex()}"
        self.term: int | None = None
        """None unless we lead. It is a new number whenever another may have led in between."""
        self.has_answered = False
        self.refusal: ApiError | None = None
        self._terms = 0
        self._renewed_at = 0.0
        self._seen: tuple[object, float] = (None, 0.0)
        self._ending, self._release = threading.Event(), False

    def guard(self, term: int) -> WriteGuard:
        async def until_it_is_safe() -> float:
            while True:
                age = time.monotonic() - self._renewed_at
                if self.term == term and age < self._duration * _WRITE_FOR:
                    return self._duration - age
                await asyncio.sleep(_LOOK_EVERY)

        return until_it_is_safe

    async def end(self, *, release: bool) -> None:
        """Releasing lets the next leader start at once, so no write may be in flight."""
        self._release = release
        self._ending.set()
        await asyncio.to_thread(self.join, self._duration * (1 - _WRITE_FOR))

    def run(self) -> None:
        asyncio.run(self._campaign())

    async def _campaign(self) -> None:
        within = self._duration * (1 - _WRITE_FOR)

        async def always() -> float:
            return within

        async with Api(self._credentials, always) as api:
            while True:
                ending = self._ending.is_set()
                if ending and not (self._release and self.term):
                    return
                try:
                    await self._try(api, within, release=ending)
                    self.has_answered, self.refusal = True, None
                except ApiError as error:
                    if error.status != 409:
                        if self.refusal is None and self.has_answered:
                            log.warning("cannot reach the lease: %s", error)
                        self.refusal = error
                if ending:
                    return
                await asyncio.to_thread(self._ending.wait, self._duration * _RENEW_EVERY)

    async def _try(self, api: Api, within: float, *, release: bool) -> None:
        leases = lease_path(self._namespace)
        found = await api.find(f"{leases}/{LEASE}", within)
        spec: dict[str, Any] = (found or {}).get("spec") or {}
        holder, began = spec.get("holderIdentity"), time.monotonic()
        if spec != self._seen[0]:
            self._seen = (spec, began)
        if holder != self.identity:
            self.term = None
            # Timed by our own clock, from when the lease was last seen to change.
            lasts = spec.get("leaseDurationSeconds") or self._duration
            if release or (holder and began < self._seen[1] + lasts):
                return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        ours = {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self._duration,
            "renewTime": now,
        }
        if release:
            self.term, ours = None, {"holderIdentity": None}
        elif holder != self.identity:
            ours |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", 0) + 1}
        if found:
            version = {"resourceVersion": found["metadata"]["resourceVersion"]}
            await api.patch(f"{leases}/{LEASE}", {"metadata": version, "spec": ours})
        else:
            await self._create(api, ours)
        if not release:
            self._renewed_at = began
            if self.term is None:
                self.term = self._terms = self._terms + 1

    async def _create(self, api: Api, spec: dict[str, Any]) -> None:
        body = {"metadata": {"name": LEASE}, "spec": spec}
        try:
            await api.send("POST", lease_path(self._namespace), body)
        except ApiError as error:
            if error.status != 404:
                raise
            await api.send("POST", "/api/v1/namespaces", {"metadata": {"name": self._namespace}})
            await api.send("POST", lease_path(self._namespace), body)
