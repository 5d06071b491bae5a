"""This module gets a starting job's claims ready for its binds, or gives them all back."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.claims.abandoned import AbandonedClaims
from giveway._drivers.kubernetes.execute.claims.binding_conditions import awaited_condition
from giveway._drivers.kubernetes.execute.claims.conflicts import DeviceConflicts
from giveway._drivers.kubernetes.execute.claims.writes import (
    ClaimKey,
    ClaimWriter,
    changed,
    check_usable,
)
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.client.api import MAX_IN_FLIGHT, Api, ApiError
from giveway._kube.objects.core import Pod
from giveway._kube.objects.dra import CLAIMS, ResourceClaim
from giveway._kube.translate.dra.claim_plans import ClaimPlan
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._protocol.units import show_duration

_POLL_EVERY = 0.1
_RETRY_AFTER = 0.5
_WATCH_CATCHES_UP_WITHIN = 2.0
_GATE_IS_OFF = (
    "a DeviceClass serves its extended resource, but the API server has the feature gate "
    "DRAExtendedResource off, so the pod would get no device. Ask through resourceClaims."
)

OnFailure = Callable[[PodInfo, NotSchedulable], None]


@dataclass(slots=True, eq=False)
class JobClaim:
    """This is one claim of a job that is being bound, with how far its writes have got."""

    plans: dict[PodInfo, ClaimPlan] = field(default_factory=dict)
    """The job's pods that use it. Their plans are alike."""
    was_written_to: bool = False
    reserved: ResourceClaim | None = None
    """The claim as it was once it had been reserved."""
    version: str = "0"
    """When the watch has got this far, it has shown all that was written for this job."""

    @property
    def plan(self) -> ClaimPlan:
        return next(iter(self.plans.values()))

    @property
    def key(self) -> ClaimKey:
        return self.plan.namespace, self.plan.name


def claims_of(pods: Sequence[PodInfo]) -> list[JobClaim]:
    claims: dict[ClaimKey, JobClaim] = {}
    for info in pods:
        for plan in info.claim_plans:
            claims.setdefault((plan.namespace, plan.name), JobClaim()).plans[info] = plan
    return list(claims.values())


def has_made_claim(info: PodInfo) -> bool:
    """Say whether a pod has a claim for its extended resources, or had one in an earlier try."""
    had_one = info.pod.status.extended_resource_claim_status is not None
    return had_one or any(not plan.uid for plan in info.claim_plans)


class ClaimBinder:
    """This carries out the plans for claims. A job's claims are written to at the same time."""

    def __init__(
        self,
        api: Api,
        driver: KubernetesDriver,
        writer: BackgroundWriter,
        conflicts: DeviceConflicts,
    ) -> None:
        self._api = api
        self._driver = driver
        self._writer = writer
        self._conflicts = conflicts
        self._claim_writer = ClaimWriter(api, driver.informers)
        self.abandoned = AbandonedClaims(api, driver, writer, self._claim_writer)
        # A claim keeps its turn for all of its writes, so a burst's first pods are bound first.
        self._protected_limit = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._other_limit = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._not_shown_yet: list[JobClaim] = []

    async def reserve(
        self, claims: Sequence[JobClaim], is_wanted: Callable[[], bool], on_failure: OnFailure
    ) -> bool:
        """Allocate and reserve every claim, and say whether that has worked."""
        has_failed = False

        async def reserve_one(claim: JobClaim) -> None:
            nonlocal has_failed
            try:
                await self._reserve(claim, lambda: not has_failed and is_wanted())
            except NotSchedulable as why:
                has_failed = True
                for info in claim.plans:
                    on_failure(info, why)

        with self._writer.urgent_write():
            if len(claims) == 1:
                await reserve_one(claims[0])  # The usual case is spared a task.
            else:
                await asyncio.gather(*map(reserve_one, claims))
        return not has_failed and all(claim.reserved for claim in claims)

    async def _reserve(self, claim: JobClaim, is_wanted: Callable[[], bool]) -> None:
        plan = claim.plan
        is_protected = next(iter(claim.plans)).bound_record.protected
        limit = self._protected_limit if is_protected else self._other_limit
        async with self._claim_writer.open(claim.key) as opened, limit:
            if not is_wanted():
                return
            self._conflicts.check_free(plan)
            claim.was_written_to = True
            try:
                claim.reserved = await opened.reserve(plan, [info.pod for info in claim.plans])
            except ApiError as error:
                raise _refusal(f"to allocate claim {plan.name}", error) from None
            finally:
                claim.version = opened.version

    async def wait_for_devices(
        self,
        claims: Sequence[JobClaim],
        is_wanted: Callable[[], bool],
        on_failure: OnFailure,
        on_waiting: Callable[[dict[PodInfo, str]], None],
    ) -> bool:
        """Wait until every binding condition is true, and say whether they are."""
        timeout = self._driver.engine.policy.kubernetes.device_timeout
        give_up_at = time.monotonic() + timeout
        while is_wanted():
            awaited: dict[PodInfo, str] = {}
            for claim in claims:
                try:
                    what = awaited_condition(self._still_reserved(claim))
                    if what and time.monotonic() > give_up_at:
                        message = f"it waited {show_duration(timeout)} in vain for {what}."
                        raise NotSchedulable(PendingReason.WAITING_FOR_DEVICE, message)
                except NotSchedulable as why:
                    for info in claim.plans:
                        on_failure(info, why)
                    return False
                if what:
                    awaited |= dict.fromkeys(claim.plans, what)
            if not awaited:
                return True
            on_waiting(awaited)
            await asyncio.sleep(_POLL_EVERY)
        return False

    def _still_reserved(self, claim: JobClaim) -> ResourceClaim:
        """Return a claim's newest version. Raise NotSchedulable if it no longer serves its pods."""
        plan = claim.plan
        newest = claim.reserved
        if self._is_shown(claim):
            newest = self._driver.informers.get(CLAIMS, *claim.key)
        usable = check_usable(newest, plan)
        holder_uids = {holder.uid for holder in usable.status.reserved_for}
        if any(info.pod.metadata.uid not in holder_uids for info in claim.plans):
            raise changed(plan, "lost its reservation")
        # Of two who have one device, the one that is not bound yet can still give it up.
        self._conflicts.check_free(plan)
        return usable

    async def name_made_claim(self, info: PodInfo) -> None:
        """Have a pod's status name the claim for its extended resources, and no earlier one."""
        made = next((plan for plan in info.claim_plans if not plan.uid), None)
        await self._set_made_claim(info, made)

    async def _set_made_claim(self, info: PodInfo, plan: ClaimPlan | None) -> None:
        named = plan and {"resourceClaimName": plan.name, "requestMappings": plan.mappings}
        patch = {
            "metadata": {"uid": info.pod.metadata.uid},
            "status": {"extendedResourceClaimStatus": named},
        }
        while not info.deleted:
            try:
                with self._writer.urgent_write():
                    answer = await self._api.amend(f"{info.pod.path}/status", patch)
                status = msgspec.json.decode(answer, type=Pod).status
                if plan and not status.extended_resource_claim_status:
                    raise NotSchedulable(PendingReason.BIND_REFUSED, _GATE_IS_OFF)
                return
            except ApiError as error:
                if not error.is_transient:
                    raise _refusal("to name its claim in its status", error) from None
            await asyncio.sleep(_RETRY_AFTER)

    async def give_back(self, claims: Sequence[JobClaim], pods: Sequence[PodInfo]) -> None:
        """Undo what has been written for those of a job's pods that will not be bound."""
        await asyncio.gather(*(self._give_back(claim, pods) for claim in claims))
        # Queued again before the watch shows this, a pod would be judged by what it had.
        give_up_at = time.monotonic() + _WATCH_CATCHES_UP_WITHIN
        while not all(map(self._is_shown, claims)) and time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL_EVERY)

    async def _give_back(self, claim: JobClaim, pods: Sequence[PodInfo]) -> None:
        leaving = [info for info in pods if info in claim.plans and not info.pod.spec.node_name]
        if not leaving or not claim.was_written_to:
            return
        if not claim.plan.uid:
            with contextlib.suppress(NotSchedulable):  # Its next bind sees to that.
                await self._set_made_claim(leaving[0], None)
        async with self._claim_writer.open(claim.key) as opened:
            # What is refused here is tried again, as with any claim that has been abandoned.
            with contextlib.suppress(ApiError):
                await opened.release({info.pod.metadata.uid for info in leaving})
            claim.version = max(claim.version, opened.version, key=int)

    def finish(self, claims: Sequence[JobClaim]) -> None:
        """End a job's plans. Each holds its devices until the watch shows what has come of it."""
        for claim in claims:
            if not self._is_shown(claim):
                self._not_shown_yet.append(claim)
                continue
            for plan in claim.plans.values():
                self._driver.claims.forget(plan)
            self.abandoned.look_at(claim.key)

    def on_step_finished(self) -> None:
        earlier, self._not_shown_yet = self._not_shown_yet, []
        self.finish(earlier)
        self._conflicts.update(self._driver.claims.changed_in_step)
        for key in self._driver.claims.changed_in_step:
            self.abandoned.look_at(key)

    def _is_shown(self, claim: JobClaim) -> bool:
        return self._driver.informers.has_reached(CLAIMS, claim.version)


def _refusal(what: str, error: ApiError) -> NotSchedulable:
    return NotSchedulable(PendingReason.BIND_REFUSED, f"the API server refused {what}: {error}")
