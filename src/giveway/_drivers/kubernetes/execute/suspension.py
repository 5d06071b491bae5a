"""This module suspends the owner of a job that is stopped, and resumes it once its pods are gone.

The two halves share nothing but the mark on the owner, so a new leader resumes as the last would.
"""

import asyncio
import logging
import math
from typing import Any

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._engine import STUCK_AFTER
from giveway._kube.client.api import MAX_IN_FLIGHT, Api, ApiError
from giveway._kube.objects.kinds import Kind
from giveway._kube.stored import suspension_mark
from giveway._kube.stored.binding_record import Signer
from giveway._kube.stored.ending import ENDED, Ending, is_to_stay_suspended
from giveway._kube.stored.suspension_mark import FIELD_MANAGER, SUSPENDED, Manifest
from giveway._kube.translate.keys import Keys
from giveway._kube.translate.steering import CANCEL
from giveway._kube.translate.suspension import Owner

log = logging.getLogger(__name__)

_MAX_CONFLICTS = 10
_DENIAL_LASTS = 60.0
_LOOK_EVERY = 0.1
_RETRY_AFTER = 2.0
_PODS_GO_WITHIN = 60.0
"""An owner whose pods run on for so long has ignored its suspension."""


class NotSuspended(Exception):
    """An owner may not or could not be suspended. The message says why."""


class Suspender:
    """A suspender writes the field that suspends an owner, and sets it back."""

    def __init__(self, api: Api, driver: KubernetesDriver, signer: Signer) -> None:
        self._api = api
        self._driver = driver
        self._signer = signer
        self._limit = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._denials: dict[Kind[Any], tuple[float, str]] = {}
        """For each kind that we lack the rights for, when and how we were last told so."""
        self._marked_since: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}
        self._resuming: set[str] = set()
        self._unresumed: dict[str, str] = {}
        """Why each owner that is due cannot be resumed. Like the three above, it is by uid."""

    @property
    def problems(self) -> list[str]:
        denials = [
            f"Giveway may not suspend {kind}, so it evicts their pods. Upgrade the chart."
            for kind in self._denials
        ]
        return [*denials, *self._unresumed.values()]

    async def suspend(self, owner: Owner) -> None:
        """Raise NotSuspended if that is refused, and ApiError if another try may succeed."""
        if owner.obstacle:
            raise NotSuspended(owner.obstacle)
        denied_at, denial = self._denials.get(owner.kind, (-math.inf, ""))
        if self._driver.clock.now() - denied_at < _DENIAL_LASTS:
            raise NotSuspended(denial)
        for _ in range(_MAX_CONFLICTS):
            try:
                async with self._limit:
                    await self._suspend_once(owner)
            except ApiError as error:
                if error.is_transient:
                    raise
                if error.status == 409:
                    continue
                if error.is_denied_by_rbac:
                    self._denials[owner.kind] = self._driver.clock.now(), str(error)
                raise NotSuspended(str(error)) from None
            self._denials.pop(owner.kind, None)
            return
        raise NotSuspended("it keeps changing")

    async def _suspend_once(self, owner: Owner) -> None:
        manifest = await self._api.find(owner.path)
        if manifest is None or manifest["metadata"]["uid"] != owner.uid:
            raise NotSuspended("it is gone")
        if suspension_mark.is_suspended(owner, manifest):
            return  # An earlier try has landed, or someone else has done it and it stays theirs.
        if obstacle := suspension_mark.why_not_to_suspend(owner, manifest):
            raise NotSuspended(obstacle)
        await self._patch(owner, suspension_mark.suspending_patch(owner, manifest, self._signer))
        log.info("%s is suspended", owner)

    async def set_ending(
        self, owner: Owner, ending: Ending | None, seen: Keys | None = None
    ) -> None:
        """Write how an owner has ended, and suspend it if that may be done, in one patch.

        With None, take that off, after which it is resumed like any other. Do nothing if it has
        been cancelled, ended or resumed since it had the keys that were `seen`.
        """
        for tries_left in reversed(range(_MAX_CONFLICTS)):
            manifest = await self._api.find(owner.path)
            if manifest is None or manifest["metadata"]["uid"] != owner.uid:
                return
            metadata = manifest["metadata"]
            keys = metadata.get("annotations", {}) | metadata.get("labels", {})
            if seen is not None and any(keys.get(key) != seen.get(key) for key in (CANCEL, ENDED)):
                return
            patch = suspension_mark.ending_patch(owner, manifest, ending, self._signer)
            try:
                await self._patch(owner, patch)
            except ApiError as error:
                if error.status != 409 or not tries_left:
                    raise
            else:
                what = f"has ended: {ending.reason.describe(0)}" if ending else "goes on again"
                log.info("%s %s", owner, what)
                return

    async def resume_forever(self) -> None:
        """Resume each marked owner once its pods have gone, whichever leader marked it."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._driver.suspended_owners.has_any.wait()
                await asyncio.sleep(_LOOK_EVERY)
                for owner in self._owners_due():
                    self._resuming.add(owner.uid)
                    tasks.create_task(self._resume(owner))

    def _owners_due(self) -> list[Owner]:
        driver = self._driver
        if not driver.is_ready():
            return []
        now = driver.clock.now()
        owners = {owner.uid: owner for owner in driver.suspended_owners.by_key.values()}
        self._marked_since = {uid: self._marked_since.get(uid, now) for uid in owners}
        self._retry_at = {uid: at for uid, at in self._retry_at.items() if at > now}
        self._unresumed = {uid: why for uid, why in self._unresumed.items() if uid in owners}
        return [
            owner
            for uid, owner in owners.items()
            if uid not in self._resuming
            and uid not in self._retry_at
            and not any(
                _is_awaited(info, self._marked_since[uid], now)
                for info in driver.pods.by_owner.get(uid, ())
            )
        ]

    async def _resume(self, owner: Owner) -> None:
        try:
            async with self._limit:
                await self._resume_once(owner)
            self._marked_since.pop(owner.uid, None)
        except ApiError as error:
            if error.status == 409:
                return
            self._retry_at[owner.uid] = self._driver.clock.now() + _RETRY_AFTER
            if not error.is_transient and owner.uid not in self._unresumed:
                self._unresumed[owner.uid] = f"cannot resume {owner}: {error}"
                log.warning("%s", self._unresumed[owner.uid])
        finally:
            self._resuming.discard(owner.uid)

    async def _resume_once(self, owner: Owner) -> None:
        manifest = await self._api.find(owner.path)
        if manifest is None:
            return
        metadata = manifest["metadata"]
        if is_to_stay_suspended(metadata.get("annotations", {}), metadata.get("labels", {})):
            return
        patch, stays_suspended = suspension_mark.resuming_patch(owner, manifest, self._signer)
        if not patch:
            return
        await self._patch(owner, patch)
        if stays_suspended:
            log.info("%s loses %s, and stays as someone else suspended it", owner, SUSPENDED)
        else:
            log.info("%s is resumed", owner)

    async def _patch(self, owner: Owner, patch: Manifest) -> None:
        # A version that lacks the field must refuse the write, rather than drop it in silence.
        await self._api.patch(
            owner.path, patch, fieldManager=FIELD_MANAGER, fieldValidation="Strict"
        )


def _is_awaited(info: PodInfo, marked_since: float, now: float) -> bool:
    """Say whether a pod has to go before its owner is resumed. None is waited for without end."""
    if gone_by := info.pod.metadata.deletion_timestamp:
        # Even once it has ended, Kubeflow's operators would take it for a failure.
        return now < gone_by.timestamp() + STUCK_AFTER
    return info.is_live and (info.being_evicted or now < marked_since + _PODS_GO_WITHIN)
