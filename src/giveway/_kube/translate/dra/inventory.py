"""This module knows the devices that drivers have published, and what allocated claims hold."""

from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from giveway._kube.objects.dra import (
    DeviceRequestAllocationResult,
    DeviceTaintRule,
    DeviceTaintRuleSpec,
    ResourceClaim,
    ResourceSlice,
    ResourceSliceSpec,
)
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.constraints import selector_of
from giveway._kube.translate.devices import model_of
from giveway._kube.translate.dra.devices import PoolDevice
from giveway._kube.translate.dra.gpus import Gpu, slice_by_name
from giveway._kube.translate.dra.pools import Pool, PoolId, may_select, only_node
from giveway._model.claims import ClaimedDevice
from giveway._model.constraints import Selector
from giveway._model.resources import Device


class Inventory:
    """An inventory holds every pool. A change to a slice costs only the work on its own pool."""

    def __init__(
        self, slices: Iterable[ResourceSlice] = (), rules: Iterable[DeviceTaintRule] = ()
    ) -> None:
        self.pools: dict[PoolId, Pool] = {}
        self._slices: dict[PoolId, dict[str, ResourceSliceSpec]] = {}
        self._pool_of_slice: dict[str, PoolId] = {}
        self._rules: dict[str, DeviceTaintRuleSpec] = {}
        self._pools_of_node: dict[str, set[PoolId]] = {}
        self.update(
            {each.metadata.name or f"#{number}": each for number, each in enumerate(slices)},
            {rule.metadata.name: rule for rule in rules},
        )

    def update(
        self,
        slices: Mapping[str, ResourceSlice | None],
        rules: Mapping[str, DeviceTaintRule | None],
    ) -> tuple[set[PoolId], set[str]]:
        """Take objects by name, or None for those gone. Return the pools and nodes that changed."""
        changed = set()
        for name, new in slices.items():
            if pool_id := self._pool_of_slice.pop(name, None):
                del self._slices[pool_id][name]
                changed.add(pool_id)
            if new:
                pool_id = self._pool_of_slice[name] = new.spec.driver, new.spec.pool.name
                self._slices.setdefault(pool_id, {})[name] = new.spec
                changed.add(pool_id)
        for name, rule in rules.items():
            for spec in filter(None, (self._rules.pop(name, None), rule.spec if rule else None)):
                changed.update(each for each in self._slices if may_select(spec, each))
            if rule:
                self._rules[name] = rule.spec
        return changed, {node for pool_id in changed for node in self._rebuild(pool_id)}

    def _rebuild(self, pool_id: PoolId) -> list[str]:
        """Make a pool anew, and return the nodes that it was or is on."""
        old = self.pools.pop(pool_id, None)
        nodes = list(old.nodes) if old else []
        for node in nodes:
            self._pools_of_node[node].remove(pool_id)
            if not self._pools_of_node[node]:
                del self._pools_of_node[node]
        if not self._slices[pool_id]:
            del self._slices[pool_id]
            return nodes
        slices = [spec for _, spec in sorted(self._slices[pool_id].items())]
        pool = self.pools[pool_id] = Pool(pool_id, slices, self._rules.values())
        for node in pool.nodes:
            self._pools_of_node.setdefault(node, set()).add(pool_id)
        return [*nodes, *pool.nodes]

    # What nodes have.

    def nodes(self) -> Collection[str]:
        return self._pools_of_node.keys()

    def pools_of(self, node: str) -> dict[PoolId, Pool]:
        return {each: self.pools[each] for each in sorted(self._pools_of_node.get(node, ()))}

    def device(self, device_id: str) -> tuple[Pool, PoolDevice] | None:
        driver, _, rest = device_id.partition("/")
        pool = self.pools.get((driver, rest.rpartition("/")[0]))
        return (pool, pool.devices[device_id]) if pool and device_id in pool.devices else None

    def gpus(self, node: str, labels: Mapping[str, str]) -> tuple[Device, ...]:
        """Return a node's GPUs. If they are of one model, its labels name that, as for a plugin."""
        devices = tuple(gpu.device for gpu in self._gpus(node))
        model = model_of(labels)
        if model and len({device.model for device in devices}) == 1:
            return tuple(replace(device, model=model) for device in devices)
        return devices

    def uuids(self, node: str) -> dict[str, str]:
        """Return the UUIDs of a node's GPUs, by which telemetry knows them, by their ids."""
        return {gpu.device.id: gpu.uuid for gpu in self._gpus(node) if gpu.uuid}

    def _gpus(self, node: str) -> list[Gpu]:
        pools = self.pools_of(node).values()
        return [gpu for pool in pools for gpu in pool.gpus if gpu.node == node]

    # What claims hold.

    def claimed(
        self, claim: ResourceClaim, name: str = "", before: Iterable[ClaimedDevice] = ()
    ) -> tuple[ClaimedDevice, ...]:
        """Return what an allocated claim holds. `name` is what its pod calls it.

        A device that no slice lists, as while its driver restarts, is charged as it was `before`.
        """
        known = {(each.choice.partition("/")[2], each.device): each for each in before}
        claimed = []
        for result in claim.results:
            choice = f"{name}/{result.request}"
            earlier = known.get((result.request, result.id))
            if earlier and not self.device(result.id):
                claimed.append(replace(earlier, choice=choice, consumes=()))
            else:
                claimed.append(self._claimed(choice, result))
        return tuple(claimed)

    def all_of(self, device_id: str) -> ClaimedDevice:
        """Return what a claim would hold that had a device to itself."""
        driver, _, rest = device_id.partition("/")
        pool, _, name = rest.rpartition("/")
        return self._claimed("", DeviceRequestAllocationResult("", driver, pool, name))

    def _claimed(self, choice: str, result: DeviceRequestAllocationResult) -> ClaimedDevice:
        if result.admin_access:
            return ClaimedDevice(choice, result.id)
        found = self.device(result.id)
        if found is None:
            if part := slice_by_name(result.driver, result.device):
                return ClaimedDevice(choice, result.id, result.id, part.size, profile=part.profile)
            return ClaimedDevice(choice, result.id)
        _, device = found
        if result.share_id:
            stated = result.consumed_capacity
            amounts = {name: thousandths(stated.get(name, 0)) for name in device.spec.capacity}
            share, consumes = device.charge(amounts)
        else:
            # If the device is shared, this claim is from before it was, and has all of it.
            amounts = {name: thousandths(c.value) for name, c in device.spec.capacity.items()}
            share, consumes = device.size, device.charge(amounts)[1]
        return ClaimedDevice(choice, device.id, device.gpu, share, consumes, device.profile)

    def node_of(self, claim: ResourceClaim) -> str:
        """Return the one node that an allocated claim is tied to, or else nothing."""
        for result in claim.results:
            if (found := self.device(result.id)) and found[1].node:
                return found[1].node
        allocation = claim.status.allocation
        return only_node(allocation.node_selector) if allocation else ""


def nodes_allowed(claim: ResourceClaim) -> Selector | None:
    """Return the nodes on which a pod can use an allocated claim, or None if it can on all."""
    allocation = claim.status.allocation
    if allocation is None or allocation.node_selector is None:
        return None
    return selector_of(allocation.node_selector.node_selector_terms)
