"""This module puts the slices of one pool together, and says what its devices take of a node.

Counters, capacities and the right to an exclusive device all become extended resources of the node.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from giveway._kube.objects.affinity import NodeSelector
from giveway._kube.objects.dra import DeviceTaintRuleSpec, KubeDevice, ResourceSliceSpec
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.dra.devices import PoolDevice, barring
from giveway._kube.translate.dra.gpus import Gpu, find_gpus
from giveway._model.constraints import Op
from giveway._protocol.units import count_of

PoolId = tuple[str, str]
"""A driver's name, and the name of one of its pools."""

_MOST_SHARES = 1 << 20
_NOT_LOCAL = "can be reached from several nodes"


class Pool:
    """A pool is a driver's devices and counters that are published together. It never changes."""

    def __init__(
        self,
        pool_id: PoolId,
        slices: Collection[ResourceSliceSpec],
        rules: Iterable[DeviceTaintRuleSpec],
    ) -> None:
        self.name = "/".join(pool_id)
        self.problem = ""
        """Why nothing can be allocated from it now, if that is so."""
        self.devices: dict[str, PoolDevice] = {}
        """By id."""
        self.gpus: list[Gpu] = []
        self.extended: dict[str, dict[str, int]] = {}
        """What it adds to the extended resources of each of its nodes."""
        self.ties_gpus_together = False
        """Whether different GPUs draw on one counter."""
        self.counter_sets: dict[str, dict[str, int]] = {}

        self._read(slices, [rule for rule in rules if may_select(rule, pool_id)])
        by_node = defaultdict(list)
        for device in self.devices.values():
            by_node[device.node].append(device)
        by_node.pop("", None)
        for node, devices in by_node.items():
            self.extended.setdefault(node, {})
            self.gpus += find_gpus(pool_id[0], devices, self.counter_sets)
        self._work_out_consumption()

    @property
    def nodes(self) -> Collection[str]:
        return self.extended.keys()

    def _read(
        self, slices: Collection[ResourceSliceSpec], rules: list[DeviceTaintRuleSpec]
    ) -> None:
        generation = max(each.pool.generation for each in slices)
        current = [each for each in slices if each.pool.generation == generation]
        expected = current[0].pool.resource_slice_count
        if len(current) != expected:
            self.problem = f"has {count_of(len(current), 'slice')}, and says that it has {expected}"
            # In the middle of an update, the devices of older slices are still there and in use.
            current = sorted(slices, key=lambda each: -each.pool.generation)
        for each in current:
            if each.node_name:
                self.extended.setdefault(each.node_name, {})
            for counter_set in each.shared_counters:
                if counter_set.name in self.counter_sets:
                    self._spoil(f"lists the counter set {counter_set.name} twice")
                totals = {name: thousandths(c.value) for name, c in counter_set.counters.items()}
                self.counter_sets.setdefault(counter_set.name, totals)
            for listed in each.devices:
                device = self._device(listed, each, rules)
                if self.devices.setdefault(device.id, device) is not device:
                    self._spoil(f"lists the device {device.name} twice")

    def _device(
        self, listed: KubeDevice, of: ResourceSliceSpec, rules: list[DeviceTaintRuleSpec]
    ) -> PoolDevice:
        spec = listed.basic or listed
        node = of.node_name or spec.node_name or only_node(of.node_selector or spec.node_selector)
        by_rules = (
            rule.taint
            for rule in rules
            if rule.device_selector and rule.device_selector.device in (None, listed.name)
        )
        taints = barring((*spec.taints, *by_rules))
        device = PoolDevice(f"{self.name}/{listed.name}", listed.name, spec, of, node, taints)
        if not node:
            device.unsupported = _NOT_LOCAL
        elif spec.node_allocatable_resources or spec.node_allocatable_resource_mappings:
            device.unsupported = "takes some of its node's own CPUs or memory"
        return device

    def _spoil(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _work_out_consumption(self) -> None:
        totals = {
            (set_name, name): (f"{self.name}/{set_name}:{name}", total)
            for set_name, counters in self.counter_sets.items()
            for name, total in counters.items()
        }
        drawn = {device: dict(self._draws(device, totals)) for device in self.devices.values()}
        counters = _Counters(dict(totals.values()), drawn)
        for users in counters.users.values():
            if len({device.node for device in users}) > 1:
                for device in users:
                    device.unsupported = "shares a counter with devices of other nodes"
            elif len({device.gpu for device in users}) > 1:
                self.ties_gpus_together = True

        # A shared device draws on counters once, however many claims share it, and a sum cannot
        # say that. If it rules out all that draw on the same, each share takes a little of every
        # rival instead, and a rival all of itself. Any other serves one claim at a time.
        rivals_of: dict[PoolDevice, Collection[PoolDevice]] = {}
        rivals: set[PoolDevice] = set()
        for device in sorted(drawn, key=lambda device: device.gpu != device.id):
            if device.is_shared and device not in rivals:
                found = counters.ruled_out_by(device)
                if found is not None:
                    rivals_of[device] = found
                    rivals.update(found)

        for device, amounts in drawn.items():
            if not device.node:
                continue
            extended = self.extended[device.node]
            device.rivals = sum(len(counters.users[name]) for name in amounts)
            if device.is_shared:
                for name, capacity in device.spec.capacity.items():
                    extended[device.resource(name)] = thousandths(capacity.value)
            if device in rivals_of:
                device.consumes = tuple((rival.id, 1) for rival in rivals_of[device])
                continue
            extended |= {name: counters.totals[name] for name in amounts}
            device.consumes = tuple(amounts.items())
            if device in rivals or not (device.is_shared or device.gpu == device.id):
                extended[device.id] = _MOST_SHARES if device in rivals else 1
                device.consumes += ((device.id, extended[device.id]),)

    def _draws(
        self, device: PoolDevice, totals: dict[tuple[str, str], tuple[str, int]]
    ) -> Iterator[tuple[str, int]]:
        for consumed in device.spec.consumes_counters:
            if consumed.counter_set not in self.counter_sets:
                self._spoil(f"lacks the counter set {consumed.counter_set} of {device.name}")
            for name, counter in consumed.counters.items():
                if (consumed.counter_set, name) not in totals:
                    self._spoil(f"lacks the counter {name} of {device.name}")
                elif (amount := thousandths(counter.value)) > 0:
                    yield totals[consumed.counter_set, name][0], amount


class _Counters:
    """These are a pool's counters, with what each device would draw on them."""

    def __init__(self, totals: dict[str, int], drawn: dict[PoolDevice, dict[str, int]]) -> None:
        self.totals = totals
        self.users: dict[str, list[PoolDevice]] = defaultdict(list)
        self._drawn = drawn
        self._demand = Counter[str]()
        for device, amounts in drawn.items():
            self._demand.update(amounts)
            for name in amounts:
                self.users[name].append(device)

    def ruled_out_by(self, device: PoolDevice) -> list[PoolDevice] | None:
        """Return those that compete with a device for counters, or None if one fits beside it."""
        own = self._drawn[device]
        left = {name: self.totals[name] - amount for name, amount in own.items()}
        scarce = [name for name in own if self._demand[name] > self.totals[name]]
        others = {other: None for name in scarce for other in self.users[name]}
        others.pop(device, None)
        is_exact = all(amount >= 0 for amount in left.values()) and all(
            any(self._drawn[other].get(name, 0) > left[name] for name in scarce) for other in others
        )
        return list(others) if is_exact else None


def may_select(rule: DeviceTaintRuleSpec, pool_id: PoolId) -> bool:
    selector = rule.device_selector
    driver, pool = pool_id
    return bool(selector and selector.driver in (None, driver) and selector.pool in (None, pool))


def only_node(selector: NodeSelector | None) -> str:
    """Return the name of a node if a selector names it alone, and asks nothing else."""
    match selector.node_selector_terms if selector else ():
        case [term] if len(term.match_fields) == 1 and not term.match_expressions:
            [by_name] = term.match_fields
            if by_name.operator is Op.IN and len(by_name.values) == 1:
                return by_name.values[0]
    return ""
