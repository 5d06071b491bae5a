"""This module makes the writes to one ResourceClaim, each under the version that it was made for.

A claim is taken in two writes, its finalizer and then its status, and is freed in the reverse
order. So a claim never has devices without the finalizer, by which Kubernetes knows to free it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec

from giveway._drivers.kubernetes.background_writer import timestamp
from giveway._drivers.kubernetes.execute.claims import protobuf
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import (
    CLAIMS,
    EXTENDED_RESOURCE_CLAIM,
    FINALIZER,
    MOST_PODS_PER_CLAIM,
    ClaimConsumer,
    ResourceClaim,
    claims_path,
)
from giveway._kube.translate.dra.claim_plans import ClaimPlan
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason

ClaimKey = tuple[str, str]
"""A claim's namespace and name."""

_RETRY_AFTER = 0.5


class _Write(NamedTuple):
    """This is one request that changes a claim."""

    method: str
    path: str
    body: dict[str, Any]


@dataclass
class _Turns:
    """This lets those who write to one claim take turns, and hands on its newest version."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0
    newest: ResourceClaim | None = None


class ClaimWriter:
    """This opens claims for writing, to one task at a time."""

    def __init__(self, api: Api, informers: InformerCache) -> None:
        self._api = api
        self._informers = informers
        self._turns: dict[ClaimKey, _Turns] = {}

    @contextlib.asynccontextmanager
    async def open(self, key: ClaimKey) -> AsyncIterator["OpenClaim"]:
        turns = self._turns.setdefault(key, _Turns())
        turns.users += 1
        try:
            async with turns.lock:
                known = turns.newest or self._informers.get(CLAIMS, *key)
                opened = OpenClaim(self._api, key, known)
                try:
                    yield opened
                finally:
                    turns.newest = opened.claim
        finally:
            turns.users -= 1
            if not turns.users:
                del self._turns[key]


class OpenClaim:
    """An open claim is one that no other task of ours writes to.

    Its methods outlast conflicts and a failing server. They raise ApiError for a refusal.
    """

    def __init__(self, api: Api, key: ClaimKey, known: ResourceClaim | None) -> None:
        self._api = api
        self._key = key
        self.claim = known
        """Its newest version that is known, or None if there is no such claim."""
        self.version = "0"
        """The last version that the API server has answered with, even if it has gone since."""
        self._is_from_server = False

    async def reserve(self, plan: ClaimPlan, pods: Sequence[Pod]) -> ResourceClaim:
        """Give it the plan's devices unless it has them, and reserve it for the pods.

        Raise NotSchedulable if it is no longer as the plan took it to be.
        """
        if not plan.uid and self.claim is None:
            await self._send(_creation(plan, pods[0]))
        await self._write_until_done(lambda claim: _next_to_reserve(claim, plan, pods))
        assert self.claim
        return self.claim

    async def release(self, pod_uids: Collection[str]) -> None:
        """Take off these pods' reservations. With its last one, a claim loses its devices."""
        # What the cache has may be older than a write of ours, and would only cost a conflict.
        await self._read()
        await self._write_until_done(lambda claim: _next_to_release(claim, pod_uids))

    async def _write_until_done(
        self, next_write: Callable[[ResourceClaim | None], _Write | None]
    ) -> None:
        """A write checks the version by itself. Anything else is concluded from no cached one."""
        while True:
            try:
                write = next_write(self.claim)
            except NotSchedulable:
                if self._is_from_server:
                    raise
                write = None
            if write:
                await self._send(write)
            elif self._is_from_server:
                return
            else:
                await self._read()

    async def _send(self, write: _Write) -> None:
        """Send a write until it is answered, so that no try of it can land afterwards.

        A conflict means that it has landed before, or never will. Only the claim can tell which.
        """
        while True:
            try:
                self._take(await self._request(write))
                return
            except ApiError as error:
                is_gone = error.status == 404 and write.method != "POST"
                if error.status == 409 or is_gone:
                    await self._read()
                    return
                if not error.is_transient:
                    raise
            await asyncio.sleep(_RETRY_AFTER)

    async def _request(self, write: _Write) -> bytes:
        if write.method == "POST":
            return await self._api.create(write.path, write.body)
        if write.method == "PATCH":
            return await self._patch(write)
        await self._api.send(write.method, write.path, write.body)
        return b""

    async def _patch(self, write: _Write) -> bytes:
        try:
            return await self._api.amend(write.path, write.body)
        except ApiError as error:
            # The patch would respell opaque configuration, in the spec or in an allocation.
            is_allocating = "allocation" in write.body.get("status", ())
            if is_allocating or "field is immutable" not in str(error):
                raise
        return await self._api.rewrite(write.path, partial(_in_protobuf, write.body))

    async def _read(self) -> None:
        namespace, name = self._key
        while True:
            try:
                self._take(await self._api.get(f"{claims_path(namespace)}/{name}"))
                return
            except ApiError as error:
                if error.status == 404:
                    self._take(b"")
                    return
                if not error.is_transient:
                    raise
            await asyncio.sleep(_RETRY_AFTER)

    def _take(self, answer: bytes) -> None:
        self.claim = msgspec.json.decode(answer, type=ResourceClaim) if answer else None
        self._is_from_server = True
        if self.claim:
            self.version = self.claim.metadata.resource_version


def made_for(claim: ResourceClaim) -> str | None:
    """Return the uid of the pod for whose extended resources a claim was made, if it was."""
    owner = claim.metadata.controller
    is_made = EXTENDED_RESOURCE_CLAIM in claim.metadata.annotations
    return owner.uid if is_made and owner else None


def check_usable(claim: ResourceClaim | None, plan: ClaimPlan) -> ResourceClaim:
    """Raise NotSchedulable if a claim has gone, is going, or has other devices than the plan's."""
    if claim is None or plan.uid not in ("", claim.metadata.uid):
        raise changed(plan, "was deleted")
    if claim.metadata.deletion_timestamp:
        raise changed(plan, "was deleted")
    if claim.status.allocation and {result.id for result in claim.results} != plan.devices:
        raise changed(plan, "was given other devices")
    return claim


def changed(plan: ClaimPlan, what_happened: str) -> NotSchedulable:
    message = f"claim {plan.name} {what_happened} while the pod was being bound."
    return NotSchedulable(PendingReason.WAITING_FOR_CLAIM, message)


def _creation(plan: ClaimPlan, pod: Pod) -> _Write:
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid}
    metadata = {
        "name": plan.name,
        "annotations": {EXTENDED_RESOURCE_CLAIM: "true"},
        "ownerReferences": [owner | {"controller": True}],
        "finalizers": [FINALIZER],
    }
    return _Write("POST", claims_path(plan.namespace), {"metadata": metadata, "spec": plan.spec})


def _next_to_reserve(
    known: ResourceClaim | None, plan: ClaimPlan, pods: Sequence[Pod]
) -> _Write | None:
    claim = check_usable(known, plan)
    holders = claim.status.reserved_for
    holder_uids = {holder.uid for holder in holders}
    newcomers = [
        ClaimConsumer(resource="pods", name=pod.metadata.name, uid=pod.metadata.uid)
        for pod in pods
        if pod.metadata.uid not in holder_uids
    ]
    if not newcomers:
        return None
    if len(holders) + len(newcomers) > MOST_PODS_PER_CLAIM:
        message = f"claim {plan.name} cannot be shared by more than {MOST_PODS_PER_CLAIM} pods."
        raise NotSchedulable(PendingReason.WAITING_FOR_CLAIM, message)
    reserved_for = [*holders, *newcomers]
    if claim.status.allocation:
        return _set_status(claim, reservedFor=reserved_for)
    if plan.allocation is None:
        raise changed(plan, "lost its devices")
    if FINALIZER not in claim.metadata.finalizers:
        return _set_finalizers(claim, [*claim.metadata.finalizers, FINALIZER])
    allocation = plan.allocation | {"allocationTimestamp": timestamp()}
    return _set_status(claim, allocation=allocation, reservedFor=reserved_for)


def _next_to_release(claim: ResourceClaim | None, pod_uids: Collection[str]) -> _Write | None:
    """Do as Kubernetes' controller does when a pod ends. It frees no claim of a waiting pod."""
    if claim is None:
        return None
    finalizers = claim.metadata.finalizers
    others = [holder for holder in claim.status.reserved_for if holder.uid not in pod_uids]
    if len(others) < len(claim.status.reserved_for):
        if others or FINALIZER not in finalizers:
            return _set_status(claim, reservedFor=others)
        return _set_status(claim, allocation=None, reservedFor=None, devices=None)
    if claim.status.allocation:
        return None
    if FINALIZER in finalizers:
        return _set_finalizers(claim, [each for each in finalizers if each != FINALIZER])
    if made_for(claim) in pod_uids and not claim.metadata.deletion_timestamp:
        return _Write("DELETE", claim.path, {"preconditions": _version_of(claim)})
    return None


def _in_protobuf(patch: dict[str, Any], claim: bytes) -> bytes:
    """Apply a patch of finalizers or of reservations to an encoded claim."""
    claim = protobuf.with_version(claim, patch["metadata"]["resourceVersion"])
    if "status" in patch:
        return protobuf.with_consumers(claim, patch["status"]["reservedFor"])
    return protobuf.with_finalizers(claim, patch["metadata"]["finalizers"])


def _version_of(claim: ResourceClaim) -> dict[str, Any]:
    return {"resourceVersion": claim.metadata.resource_version}


def _set_finalizers(claim: ResourceClaim, finalizers: list[str]) -> _Write:
    metadata = _version_of(claim) | {"finalizers": finalizers}
    return _Write("PATCH", claim.path, {"metadata": metadata})


def _set_status(claim: ResourceClaim, **status: object) -> _Write:
    body = {"metadata": _version_of(claim), "status": status}
    return _Write("PATCH", f"{claim.path}/status", body)
