"""This module follows which devices of the fleet would serve one kind of request."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from giveway._kube.objects.dra import DeviceToleration
from giveway._kube.translate.dra.capacity import amounts_taken
from giveway._kube.translate.dra.devices import PoolDevice
from giveway._kube.translate.dra.gpus import names_a_gpu_driver
from giveway._kube.translate.dra.pools import Pool, PoolId
from giveway._kube.translate.dra.selectors import Selectors
from giveway._kube.translate.not_schedulable import PendingReason
from giveway._model.claims import IDENTITY, DeviceOffer
from giveway._protocol.quoting import quoted


class RequestKind(msgspec.Struct):
    """This is all of a request that decides which devices are offered to it, and as what."""

    expressions: tuple[str, ...]
    """The class's selectors come first, since the request's may count on them."""
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: dict[str, int] = {}
    attributes: tuple[str, ...] = ()
    """Those that the claim's constraints compare."""
    admin_access: bool = False
    takes_all: bool = False

    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:20]


class Obstacle(NamedTuple):
    """This says why a request cannot be met, in words that follow its name."""

    reason: PendingReason
    text: str


class Outlook(NamedTuple):
    """This is all that a pod's translation needs to know of the devices that match a request."""

    has_gpus: bool = False
    has_others: bool = False
    obstacle: Obstacle | None = None

    @property
    def has_devices(self) -> bool:
        return self.has_gpus or self.has_others


BEING_EVALUATED = Outlook(
    obstacle=Obstacle(PendingReason.WAITING_FOR_CLAIM, "has selectors that are being evaluated")
)


@dataclass
class _InPool:
    """This is what one pool has for a request, or as much of that as is known so far."""

    candidates: list[PoolDevice]
    """The devices that have passed the first `passed` selectors."""
    passed: int = 0
    offers: dict[str, list[DeviceOffer]] = field(default_factory=lambda: defaultdict(list))
    """By node."""
    barred: set[str] = field(default_factory=set)
    """The nodes that have a device which matches, or might, and is not offered."""
    has_gpus: bool = False
    has_others: bool = False
    obstacle: Obstacle | None = None


class Matching:
    """A matching is brought up to date one pool at a time."""

    def __init__(self, kind: RequestKind, pools: Iterable[PoolId]) -> None:
        self.kind = kind
        self.outlook = BEING_EVALUATED
        self.seconds_spent = 0.0
        """On catching up, since it was last up to date."""
        self._due: dict[PoolId, _InPool | None] = dict.fromkeys(pools)
        """The pools that can be worked on now, with the work done so far."""
        self._waiting: dict[PoolId, _InPool] = {}
        """Those whose next selector's verdicts are not known yet."""
        self._pools: dict[PoolId, _InPool] = {}
        self._with_gpus: set[PoolId] = set()
        self._with_others: set[PoolId] = set()
        self._obstacles: dict[PoolId, Obstacle] = {}

    @property
    def is_due(self) -> bool:
        return bool(self._due) or (self.outlook is BEING_EVALUATED and not self._waiting)

    @property
    def is_current(self) -> bool:
        return not (self.is_due or self._waiting)

    def pools_changed(self, pools: Iterable[PoolId]) -> None:
        for pool_id in pools:
            self._waiting.pop(pool_id, None)
            self._due[pool_id] = None

    def verdicts_came(self, expressions: set[str]) -> None:
        if not expressions.isdisjoint(self.kind.expressions):
            self._due |= self._waiting
            self._waiting = {}

    def work(self, pools: Mapping[PoolId, Pool], selectors: Selectors, seconds: float) -> set[str]:
        """Match pools for about this long, and return the nodes whose offers have changed."""
        nodes: set[str] = set()
        started = time.monotonic()
        while self._due:
            pool_id, found = self._due.popitem()
            pool = pools.get(pool_id)
            found = found or _InPool(list(pool.devices.values()) if pool else [])
            if self._match(found, selectors):
                self._record(pool_id, found)
                # Until now, this pool has kept all offers for `All` off its nodes.
                nodes.update(pool.nodes if pool and self.kind.takes_all else found.offers)
            else:
                self._waiting[pool_id] = found
            if time.monotonic() - started > seconds:
                break
        self.seconds_spent += time.monotonic() - started
        if not (self._due or self._waiting):
            self.outlook = self._outlook(selectors)
            self.seconds_spent = 0
        return nodes

    def nodes(self) -> set[str]:
        return {node for found in self._pools.values() for node in found.offers}

    def offers_on(self, node: str, pools: Mapping[PoolId, Pool]) -> list[DeviceOffer]:
        """Return the offers of a node that has these pools."""
        offers: list[DeviceOffer] = []
        for pool_id, pool in pools.items():
            found = self._pools.get(pool_id)
            is_unknown = pool_id in self._due or pool_id in self._waiting or pool.problem
            if self.kind.takes_all and (is_unknown or (found and node in found.barred)):
                return []
            if found and not is_unknown:
                offers += found.offers.get(node, ())
        return offers

    def _record(self, pool_id: PoolId, found: _InPool) -> None:
        self._pools.pop(pool_id, None)
        if found.offers or found.barred:
            self._pools[pool_id] = found
        (self._with_gpus.add if found.has_gpus else self._with_gpus.discard)(pool_id)
        (self._with_others.add if found.has_others else self._with_others.discard)(pool_id)
        self._obstacles.pop(pool_id, None)
        if found.obstacle:
            self._obstacles[pool_id] = found.obstacle

    def _outlook(self, selectors: Selectors) -> Outlook:
        for expression in self.kind.expressions:
            if fault := selectors.fault(expression):
                is_ours = fault.kind != "runaway"
                reason = PendingReason.UNSUPPORTED if is_ours else PendingReason.INVALID
                text = f"has a selector, {quoted(expression)}, that {fault.text}"
                return Outlook(obstacle=Obstacle(reason, text))
        outlook = Outlook(bool(self._with_gpus), bool(self._with_others))
        if outlook.has_devices and not self.kind.takes_all:
            return outlook
        for _, obstacle in sorted(self._obstacles.items()):
            # `All` has to include what is not supported, and it is not known on which nodes.
            if not outlook.has_devices or obstacle.reason is PendingReason.UNSUPPORTED:
                return Outlook(obstacle=obstacle)
        return outlook

    @property
    def is_meant_for_gpus(self) -> bool:
        """Whether its selectors name a driver of GPUs, for when no device matches them yet."""
        return not self.kind.admin_access and names_a_gpu_driver(self.kind.expressions)

    def _match(self, found: _InPool, selectors: Selectors) -> bool:
        """Go on until a verdict is not known, and say whether it is done. An error is no match."""
        devices = found.candidates
        for expression in self.kind.expressions[found.passed :]:
            verdicts = selectors.verdicts(expression, devices)
            if verdicts is None:
                return False
            pairs = list(zip(devices, verdicts, strict=True))
            for device, verdict in pairs:
                if isinstance(verdict, str):
                    found.barred.add(device.node)
                    found.obstacle = found.obstacle or Obstacle(
                        PendingReason.INVALID,
                        f"has a selector, {quoted(expression)}, "
                        f"that fails on the device {device.id}: {verdict}",
                    )
            devices = found.candidates = [device for device, verdict in pairs if verdict is True]
            found.passed += 1
        # A device that has to be attached first is the last resort, as in kube-scheduler.
        devices.sort(key=lambda device: (bool(device.spec.binding_conditions), device.rivals))
        for device in devices:
            self._offer(device, found)
        found.candidates = []
        return True

    def _offer(self, device: PoolDevice, found: _InPool) -> None:
        kind = self.kind
        amounts: dict[str, int] | None = {}
        if kind.capacity or device.is_shared:
            amounts = amounts_taken(device.spec.capacity, kind.capacity)
        if amounts is None:
            return
        if unsupported := device.unsupported or self._unsupported_attribute(device):
            text = f"matches the device {device.id}, which {unsupported}. That is not supported"
            found.obstacle = Obstacle(PendingReason.UNSUPPORTED, text)
            found.barred.add(device.node)
            return

        gpu = "" if kind.admin_access else device.gpu
        found.has_gpus |= bool(gpu)
        found.has_others |= not gpu
        if device.taints and not device.is_tolerated(kind.tolerations):
            found.barred.add(device.node)
            return
        share, consumes = (0, ()) if kind.admin_access else device.charge(amounts)
        attributes = {
            name: value
            for name in kind.attributes
            if (value := device.id if name == IDENTITY else device.comparable(name))
        }
        offer = DeviceOffer(
            device.id, gpu, share, consumes, attributes, device.location(), device.profile
        )
        found.offers[device.node].append(offer)

    def _unsupported_attribute(self, device: PoolDevice) -> str:
        for name in self.kind.attributes:
            if device.attribute(name) and device.comparable(name) is None:
                return f"has a list of several values as {name}, and a constraint compares that"
        return ""
