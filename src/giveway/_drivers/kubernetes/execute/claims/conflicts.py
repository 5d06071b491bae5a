"""This module finds the devices that have been allocated twice, which the API server allows.

It goes by the API's own rules, and not by the engine's accounts, which may be stricter.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.execute.claims.writes import ClaimKey
from giveway._kube.objects.dra import CLAIMS, AllocationResult, DeviceRequestAllocationResult
from giveway._kube.objects.kinds import NODES, PODS
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.dra.claim_plans import ClaimPlan
from giveway._kube.translate.dra.pools import Pool, PoolId
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._protocol.units import count_of

log = logging.getLogger(__name__)

_Results = Sequence[DeviceRequestAllocationResult]
_Conflicts = dict[str, set[ClaimKey]]
"""By the id of a device, or of a set of counters, the claims that want more of it than there is."""

_REASON = "DeviceAllocatedTwice"
_MAX_LISTED = 10


class DeviceConflicts:
    """This follows every claim's devices. It reports conflicts, and stops no pod for them."""

    def __init__(self, driver: KubernetesDriver, writer: BackgroundWriter) -> None:
        self._driver = driver
        self._writer = writer
        self._results: dict[PoolId, dict[ClaimKey, _Results]] = {}
        self._pools_of: dict[ClaimKey, list[PoolId]] = {}
        self._found: dict[PoolId, _Conflicts] = {}

    @property
    def count(self) -> int:
        return sum(map(len, self._found.values()))

    def problems(self) -> list[str]:
        found = sorted(each for conflicts in self._found.values() for each in conflicts.items())
        problems = [_describe(*each) for each in found[:_MAX_LISTED]]
        if len(found) > _MAX_LISTED:
            more = count_of(len(found) - _MAX_LISTED, "more device")
            problems.append(f"the same holds for {more}.")
        return problems

    def check_free(self, plan: ClaimPlan) -> None:
        """Raise NotSchedulable if another claim has been seen to get a device of a plan's."""
        if plan.allocation is None:
            return
        key = (plan.namespace, plan.name)
        planned = msgspec.convert(plan.allocation, AllocationResult).devices.results
        for pool_id, results in _by_pool(planned).items():
            all_results = self._results.get(pool_id, {}) | {key: results}
            for what, claims in _conflicts_in(self._pool(pool_id), all_results).items():
                if key in claims:
                    message = f"another scheduler allocated {what} while the pod was being bound."
                    raise NotSchedulable(PendingReason.WAITING_FOR_CLAIM, message)

    def update(self, changed: Sequence[ClaimKey]) -> None:
        """Take in the claims that have changed, and announce each conflict that is new."""
        pool_ids = set()
        for key in changed:
            for pool_id in self._pools_of.pop(key, ()):
                del self._results[pool_id][key]
                pool_ids.add(pool_id)
            claim = self._driver.informers.get(CLAIMS, *key)
            for pool_id, results in _by_pool(claim.results if claim else ()).items():
                self._results.setdefault(pool_id, {})[key] = results
                self._pools_of.setdefault(key, []).append(pool_id)
                pool_ids.add(pool_id)
        for pool_id in pool_ids:
            before = self._found.pop(pool_id, {})
            if not self._results[pool_id]:
                del self._results[pool_id]
            elif found := _conflicts_in(self._pool(pool_id), self._results[pool_id]):
                self._found[pool_id] = found
                for what, claims in found.items():
                    if not claims <= before.get(what, set()):
                        self._announce(what, claims)

    def _pool(self, pool_id: PoolId) -> Pool | None:
        return self._driver.claims.offers.inventory.pools.get(pool_id)

    def _announce(self, what: str, keys: set[ClaimKey]) -> None:
        informers = self._driver.informers
        problem = _describe(what, keys)
        log.warning("%s", problem)
        claims = list(filter(None, (informers.get(CLAIMS, *key) for key in keys)))
        for name in set(map(self._driver.claims.offers.inventory.node_of, claims)):
            if node := informers.get(NODES, "", name):
                message = f"{problem[0].upper()}{problem[1:]}"
                self._writer.event(node, _REASON, message, warning=True, once=True)
        for claim in claims:
            # The other claim may be another team's, so only the node's Event names it.
            message = (
                f"Its claim {claim.metadata.name} and another were both allocated {what}. "
                "One of their pods may fail to start, or both may use the device."
            )
            for holder in claim.status.reserved_for:
                pod = informers.get(PODS, claim.metadata.namespace, holder.name)
                if pod and pod.metadata.uid == holder.uid:
                    self._writer.event(pod, _REASON, message, warning=True, once=True)


def _describe(what: str, keys: set[ClaimKey]) -> str:
    names = " and ".join(f"{namespace}/{name}" for namespace, name in sorted(keys)[:_MAX_LISTED])
    return (
        f"the device {what} is allocated twice, to the claims {names}. "
        "Delete the pods of one, and let only one scheduler allocate on its node."
    )


def _by_pool(results: _Results) -> Mapping[PoolId, _Results]:
    by_pool = defaultdict(list)
    for result in results:
        if not result.admin_access:
            by_pool[result.driver, result.pool].append(result)
    return by_pool


def _conflicts_in(pool: Pool | None, results_of: Mapping[ClaimKey, _Results]) -> _Conflicts:
    """Without its slices, a pool shows only the devices that are taken whole and named twice."""
    if len(results_of) < 2:
        return {}
    uses: dict[str, list[DeviceRequestAllocationResult]] = defaultdict(list)
    users: _Conflicts = defaultdict(set)
    for key, results in results_of.items():
        for result in results:
            uses[result.id].append(result)
            users[result.id].add(key)
    conflicts = {
        device_id: users[device_id]
        for device_id, results in uses.items()
        if len(users[device_id]) > 1 and not _can_share(pool, results)
    }
    return conflicts | (_overdrawn_counters(pool, users) if pool else {})


def _can_share(pool: Pool | None, results: _Results) -> bool:
    if not all(result.share_id for result in results):
        return False
    device = pool.devices.get(results[0].id) if pool else None
    return device is None or all(
        sum(thousandths(result.consumed_capacity.get(name, 0)) for result in results)
        <= thousandths(capacity.value)
        for name, capacity in device.spec.capacity.items()
    )


def _overdrawn_counters(pool: Pool, users: _Conflicts) -> _Conflicts:
    """A device draws on its counters once, however many claims share it."""
    drawn = Counter[tuple[str, str]]()
    drawers: dict[tuple[str, str], set[ClaimKey]] = defaultdict(set)
    for device in filter(None, map(pool.devices.get, users)):
        for consumed in device.spec.consumes_counters:
            for name, counter in consumed.counters.items():
                if amount := thousandths(counter.value):
                    drawn[consumed.counter_set, name] += amount
                    drawers[consumed.counter_set, name] |= users[device.id]
    conflicts: _Conflicts = {}
    for (set_name, name), amount in drawn.items():
        total = pool.counter_sets.get(set_name, {}).get(name, amount)
        if amount > total and len(drawers[set_name, name]) > 1:
            conflicts.setdefault(f"{pool.name}/{set_name}", set()).update(drawers[set_name, name])
    return conflicts
