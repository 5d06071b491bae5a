"""This module keeps each node's offers up to date, for every kind of request that pods make.

A changed slice is matched again alone, a new kind of request is matched against the fleet once, and
a claim of a known kind costs nothing that grows with the fleet. The scheduler stands still for
this work only briefly. What is left is done a little at a time, between its other work.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from giveway._kube.client.informer import InformerCache, Lister, ObjectKey
from giveway._kube.objects.dra import (
    DEVICE_CLASSES,
    MOST_DEVICES_PER_CLAIM,
    SLICES,
    TAINT_RULES,
)
from giveway._kube.objects.kinds import Kind
from giveway._kube.objects.meta import Object
from giveway._kube.translate.devices import WHOLE_GPU_RESOURCES
from giveway._kube.translate.dra import requests
from giveway._kube.translate.dra.extended import class_of
from giveway._kube.translate.dra.gpus import BY_CLAIM, has_plugin_gpus
from giveway._kube.translate.dra.inventory import Inventory
from giveway._kube.translate.dra.matching import Matching, RequestKind
from giveway._kube.translate.dra.pools import Pool, PoolId
from giveway._kube.translate.dra.selectors import Selectors
from giveway._model.claims import Claims, DeviceOffer
from giveway._model.resources import UNPARTITIONED, WHOLE, Device, DeviceState, Node, Slice

REQUESTS = Kind("kinds of device request", Object)
"""No cluster has this kind. A pod reads one of these for each key among its claims."""

_MOST_BUDGET = 0.5
"""For how many seconds the scheduler may stand still while devices are matched."""
_BUDGET_PER_SECOND = 0.1
"""How fast that time budget is refilled."""
_SECONDS_FOR_A_TURN = 0.01
_WHOLE_BY_CLAIM = Slice(resource=BY_CLAIM)

_Offers = dict[str, tuple[DeviceOffer, ...]]


class Changes(NamedTuple):
    """These are the nodes to translate again, and the keys whose readers are to be."""

    nodes: set[str]
    keys: set[ObjectKey]


class Offers:
    """This joins the inventory to the kinds of request that are in use."""

    def __init__(self) -> None:
        self.inventory = Inventory()
        self._selectors = Selectors()
        self._matchings: dict[str, Matching] = {}
        self._stale: dict[str, Matching] = {}
        self._budget = _MOST_BUDGET
        self._last_worked = time.monotonic()
        self._gpu_resources: dict[str, str] = {}
        """The key of the class that serves each extended resource of whole GPUs."""
        self._changes = Changes(set(), set())

    @property
    def is_busy(self) -> bool:
        """Whether devices are still being matched, so that changes will come with no event."""
        return bool(self._stale)

    def apply(self, cache: InformerCache, changed: Iterable[ObjectKey]) -> None:
        """Take note of the slices, taint rules and classes among some changed objects."""
        found: dict[Kind[Any], dict[str, Any]] = {SLICES: {}, TAINT_RULES: {}, DEVICE_CLASSES: {}}
        for kind, _, name in changed:
            if kind in found:
                found[kind][name] = cache.by_name(kind).get(name)
        pools, nodes = self.inventory.update(found[SLICES], found[TAINT_RULES])
        self._changes.nodes.update(nodes)
        if pools:
            for matching in self._matchings.values():
                matching.pools_changed(pools)
            self._stale = dict(self._matchings)
        if found[DEVICE_CLASSES]:
            self._follow_gpu_resources(Lister(cache))
        self._refresh()

    def claims_of(self, specs: Iterable[requests.NamedSpec], lister: Lister) -> Claims | None:
        """Translate a pod's claims, or raise NotSchedulable. The lister notes the keys."""

        def follow(kind: RequestKind) -> tuple[str, Matching]:
            key = kind.key()
            lister.keys_read.add((REQUESTS, "", key))
            if key not in self._matchings:
                self._follow(key, kind)
                self._refresh()
                self._changes.keys.discard((REQUESTS, "", key))  # Nobody read it before.
            return key, self._matchings[key]

        return requests.claims_of(specs, lister, follow)

    def take_changes(self) -> Changes:
        self._refresh(at_least=_SECONDS_FOR_A_TURN)
        changes, self._changes = self._changes, Changes(set(), set())
        return changes

    def keep_only(self, is_read: Callable[[ObjectKey], bool]) -> None:
        """Forget the kinds of request that no pod makes any more."""
        for key in list(self._matchings):
            if not (is_read((REQUESTS, "", key)) or key in self._gpu_resources.values()):
                self._changes.nodes.update(self._matchings.pop(key).nodes())
                self._stale.pop(key, None)
        kinds = (matching.kind for matching in self._matchings.values())
        self._selectors.keep_only({each for kind in kinds for each in kind.expressions})

    def retry_selectors(self) -> None:
        """Match again where the child failed. A class's selector would stop all its pods."""
        expressions = self._selectors.retry()
        for key, matching in self._matchings.items():
            if not expressions.isdisjoint(matching.kind.expressions):
                matching.pools_changed(self.inventory.pools)
                self._stale[key] = matching

    def close(self) -> None:
        self._selectors.close()

    def _follow(self, key: str, kind: RequestKind) -> None:
        self._matchings[key] = self._stale[key] = Matching(kind, self.inventory.pools)

    def _follow_gpu_resources(self, lister: Lister) -> None:
        keys = {}
        for resource in WHOLE_GPU_RESOURCES:
            found = class_of(resource, lister)
            expressions = requests.expressions_of(found.spec.selectors) if found else None
            if expressions is not None:
                kind = RequestKind(expressions)
                key = keys[resource] = kind.key()
                if key not in self._matchings:
                    self._follow(key, kind)
        if keys != self._gpu_resources:
            self._gpu_resources = keys
            self._changes.nodes.update(self.inventory.nodes())

    def _refresh(self, at_least: float = 0) -> None:
        """Bring matchings up to date, while the time budget lasts. The cheapest go first."""
        if not self._stale:
            return
        started = time.monotonic()
        earned = (started - self._last_worked) * _BUDGET_PER_SECOND
        deadline = started + max(at_least, min(_MOST_BUDGET, self._budget + earned))
        self._collect_verdicts(deadline=0)
        while self._stale and (at_least or time.monotonic() < deadline):
            at_least = 0
            due = [(each.seconds_spent, key) for key, each in self._stale.items() if each.is_due]
            if due:
                self._give_a_turn(min(due)[1])
            elif not self._collect_verdicts(deadline):
                break
        self._last_worked = time.monotonic()
        self._budget = max(0, deadline - self._last_worked)

    def _collect_verdicts(self, deadline: float) -> bool:
        known = self._selectors.collect(deadline)
        for matching in self._stale.values() if known else ():
            matching.verdicts_came(known)
        return bool(known)

    def _give_a_turn(self, key: str) -> None:
        matching = self._stale[key]
        outlook = matching.outlook
        nodes = matching.work(self.inventory.pools, self._selectors, _SECONDS_FOR_A_TURN)
        self._changes.nodes.update(nodes)
        if matching.outlook != outlook:
            self._changes.keys.add((REQUESTS, "", key))
        if matching.is_current:
            del self._stale[key]

    # Nodes.

    def with_devices(self, node: Node) -> Node:
        """Return a node with what its slices add to it."""
        pools = self.inventory.pools_of(node.name)
        if not pools:
            return node
        gpus, offers = self._supply(node, pools)
        extended = dict(node.extended)
        for pool in pools.values():
            extended |= pool.extended[node.name]
        cards = sum(gpu.slice == UNPARTITIONED for gpu in gpus)
        for resource, key in self._gpu_resources.items():
            if _any_card_would_do(gpus, offers.get(key, ()), pools):
                extended[resource] = cards
        # A node that has changed over from the device plugin still lists its GPUs, as failed.
        from_plugin = node.devices if has_plugin_gpus(node) or not gpus else ()
        return replace(
            node,
            devices=(*from_plugin, *gpus),
            extended=tuple(sorted(extended.items())),
            offers=offers,
        )

    def problems(self, node: Node) -> list[str]:
        """Say why some of the devices in a node's slices are not used. Give it as it is alone."""
        pools = self.inventory.pools_of(node.name)
        problems = [
            f"the pool {pool.name} {pool.problem}, so none of its devices is allocated"
            for pool in pools.values()
            if pool.problem
        ]
        gpus, offers = self._supply(node, pools)
        if gpus and has_plugin_gpus(node):
            return [
                *problems,
                "both a device plugin and a DRA driver offer its GPUs, and only the plugin's are "
                "used. Run one of them",
            ]
        for resource, key in self._gpu_resources.items():
            if gpus and (obstacle := self._matchings[key].outlook.obstacle) and not self.is_busy:
                problems.append(f"the DeviceClass for {resource} {obstacle.text}")
            elif key in offers and not _any_card_would_do(gpus, offers[key], pools):
                problems.append(
                    f"its GPUs can be had by a claim but not as {resource}, since the DeviceClass "
                    "for that would not give each of its cards, whole"
                )
        return problems

    def _supply(self, node: Node, pools: Mapping[PoolId, Pool]) -> tuple[list[Device], _Offers]:
        """Return a node's GPUs and offers. A barred GPU that no request may have is drained."""
        gpus = self.inventory.gpus(node.name, dict(node.labels))
        is_the_plugins = bool(gpus) and has_plugin_gpus(node)
        offers = {}
        for key, matching in self._matchings.items():
            own = matching.offers_on(node.name, pools)
            if is_the_plugins and any(offer.gpu for offer in own):
                own = [] if matching.kind.takes_all else [each for each in own if not each.gpu]
            if own and not (matching.kind.takes_all and len(own) > MOST_DEVICES_PER_CLAIM):
                offers[key] = tuple(own)

        usable = {offer.gpu for own in offers.values() for offer in own}
        for pool in () if is_the_plugins else pools.values():
            usable.update(device.gpu for device in pool.devices.values() if not device.taints)
        listed = [
            gpu if gpu.id in usable else replace(gpu, state=DeviceState.DRAINED) for gpu in gpus
        ]
        return self._kept_for_claims(listed, offers), offers

    def _kept_for_claims(self, gpus: list[Device], offers: _Offers) -> list[Device]:
        """Keep tasks with no claims off the open cards that their resource's class would not give.

        Such a card may have a taint that only some claims tolerate, or be listed only in parts.
        """
        of_classes = (
            offer for key in self._gpu_resources.values() for offer in offers.get(key, ())
        )
        given = {offer.device for offer in of_classes if offer.share == WHOLE}
        others = _open_cards(gpus) - given if given else ()
        return [replace(gpu, slice=_WHOLE_BY_CLAIM) if gpu.id in others else gpu for gpu in gpus]


def _open_cards(gpus: list[Device]) -> set[str]:
    return {gpu.id for gpu in gpus if gpu.slice == UNPARTITIONED and gpu.state is DeviceState.OPEN}


def _any_card_would_do(
    gpus: list[Device], offers: tuple[DeviceOffer, ...], pools: Mapping[PoolId, Pool]
) -> bool:
    """Say whether a class has every open card, since a task with no claims may be given any."""
    cards = _open_cards(gpus)
    offered = {offer.device for offer in offers if offer.share == WHOLE}
    are_tied = any(pool.ties_gpus_together for pool in pools.values() if pool.gpus)
    return bool(cards) and cards <= offered and not are_tied
