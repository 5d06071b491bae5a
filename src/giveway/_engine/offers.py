"""The GPU models and slices on which a job could run at all, were the fleet empty."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from giveway._engine import devices
from giveway._engine.cluster import Cluster
from giveway._engine.diagnosis import tally
from giveway._engine.host import NodeInfo
from giveway._engine.room import CardModels, adjusted, largest_first, pick_cards
from giveway._engine.teams import TeamBooks
from giveway._engine.topology import Region, of_models, required_regions
from giveway._model.gpu_models import models_named
from giveway._model.mig import family_of
from giveway._model.reasons import (
    DevicesUnavailable,
    DomainTooSmall,
    FitsNoNode,
    LargerThanLimit,
    NoSuchDevice,
    Reason,
    TooLarge,
)
from giveway._model.resources import (
    ALL_MODELS,
    UNPARTITIONED,
    WHOLE,
    Amounts,
    Binding,
    Request,
    Task,
)

_LARGEST_MEMO = 50_000
_KINDS_NAMED = 8

_CardsOf = Callable[[NodeInfo, Task], CardModels]


class Offer(NamedTuple):
    """One proposal of GPUs. Its `usage` names a model unless the job has to mix models.

    Its `demand` is the job's, with every wish worked out.
    """

    demand: Request
    models: frozenset[str]
    usage: Amounts

    @property
    def gpus(self) -> int:
        return self.usage[ALL_MODELS]


class Offers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._memo: dict[Request, list[Offer] | Reason] = {}
        self.changes = 0

    def forget(self) -> None:
        self.changes += 1
        self._memo.clear()

    def of(self, demand: Request, team: TeamBooks) -> list[Offer] | Reason:
        if demand not in self._memo:
            if len(self._memo) > _LARGEST_MEMO:
                self.forget()
            self._memo[demand] = self._find(demand)
        offers = self._memo[demand]
        if isinstance(offers, Reason) or not team.limited_by:
            return offers
        refusals = [_past_limit(offer, team) for offer in offers]
        allowed = [offer for offer, refusal in zip(offers, refusals, strict=True) if not refusal]
        return allowed or next(refusal for refusal in refusals if refusal)

    def _find(self, demand: Request) -> list[Offer] | Reason:
        cluster = self._cluster
        catalogue = devices.catalogue_of(cluster.fitted)
        known = dict.fromkeys(model for model, _ in catalogue if demand.gpus)
        models = models_named(demand.models, known)
        if lacking := catalogue and _lacking_device(demand, models, catalogue):
            return lacking
        total = cluster.capacity[ALL_MODELS]
        if not any(part.device_request for part in demand.tasks):
            total = WHOLE * sum(
                n for ((_, cut), _), n in cluster.fitted.items() if cut == UNPARTITIONED
            )
        if demand.gpus > total:
            return TooLarge(demand.gpus, total)
        # A job's slowest card sets its pace, so it mixes models only if no one model can hold it.
        for choices in ([[model] for model in models], [models]):
            offers = [
                _offer(variant, choice, pure=len(choice) == 1)
                for choice in choices
                for variant in devices.variants(demand, choice, catalogue)
            ]
            if possible := [offer for offer in offers if self._fits(offer, _all_cards)]:
                sliced = [o for o in possible if not devices.falls_back_to_whole(o.demand)]
                possible = sorted(sliced or possible, key=lambda offer: offer.gpus)
                closed = cluster.capacity[ALL_MODELS] - cluster.open_capacity.get(ALL_MODELS, 0)
                if closed:
                    possible = [o for o in possible if self._fits(o, NodeInfo.models_for)]
                return possible or DevicesUnavailable(closed)
        return self._why_none(demand, models, catalogue)

    def _why_none(self, demand: Request, models: list[str], catalogue: devices.Catalogue) -> Reason:
        cluster = self._cluster
        met = (v for choice in models for v in devices.variants(demand, [choice], catalogue))
        demand = next(met, demand)
        if demand.topology and (label := demand.topology.required):
            supply = of_models(lambda host: host.size, models)
            sizes = [sum(map(supply, hosts)) for hosts in cluster.domains(label).values()]
            anywhere = _offer(replace(demand, topology=None), models, pure=False)
            if max(sizes, default=0) < demand.gpus or self._fits(anywhere, _all_cards):
                return DomainTooSmall(label, demand.gpus, max(sizes, default=0) or None)
        largest = largest_first(demand)[0]
        nodes = (
            tally(cluster, demand, models, lambda host: host.capacity)
            if largest.constraints
            else ()
        )
        return FitsNoNode(largest.shape(), len(demand.tasks), demand.models, nodes)

    def _fits(self, offer: Offer, cards_of: _CardsOf) -> bool:
        regions = required_regions(self._cluster, offer.demand, lambda host: host.size)
        return any(self._fits_in(region, offer, cards_of) for region in regions)

    def _fits_in(self, region: Region, offer: Offer, cards_of: _CardsOf) -> bool:
        demand = offer.demand
        left = Counter(largest_first(demand))
        hosts: Iterable[NodeInfo] = self._cluster.hosts.values()
        if region is not None:
            hosts = (
                region if all(part.devices for part in left) else dict.fromkeys([*region, *hosts])
            )
        for host in hosts:
            room, outside = host.capacity, region is not None and host not in region
            for part in [p for p in left if not (host.suits.filter(p) or (outside and p.devices))]:
                before, models = left[part], cards_of(host, part)
                while (
                    left[part]
                    and (cards := pick_cards(room, models, part, offer.models)) is not None
                ):
                    left[part] -= 1
                    room = adjusted(room, Binding(host.node.name, cards, part), -1)
                    if demand.one_per_node:
                        break
                if demand.one_per_node and left[part] < before:
                    break
            if not (left := +left):
                return True
        return False


def _lacking_device(
    demand: Request, models: list[str], catalogue: devices.Catalogue
) -> NoSuchDevice | None:
    for part in dict.fromkeys(part for part in demand.tasks if part.devices):
        if part.device_request:
            if any(any(devices.ways_to_meet(part, [model], catalogue)) for model in models):
                continue
            lacks = str(part.device_request)
        elif any((model, part.slice) in catalogue for model in models):
            continue
        else:
            lacks = "a whole card" if part.share == WHOLE else "a card that it can share"
        of_model = f" of model {' or '.join(demand.models)}" if demand.models else ""
        profile = part.device_request.profile if part.device_request else ""
        absent = profile and all(cut.profile != profile for _, cut in catalogue)
        families = filter(None, map(family_of, models if absent else ()))
        profiles = dict.fromkeys(each.name for family in families for each in family.profiles)
        there_are = devices.describe(catalogue)[:_KINDS_NAMED]
        return NoSuchDevice(lacks + of_model, there_are, profile, tuple(profiles))
    return None


def _offer(demand: Request, models: list[str], *, pure: bool) -> Offer:
    usage = dict.fromkeys([ALL_MODELS, *models[:pure]], demand.gpus)
    return Offer(demand, frozenset(models), usage)


def _all_cards(host: NodeInfo, part: Task) -> CardModels:
    return [card.model if card.slice == part.slice else None for card in host.node.devices]


def _past_limit(offer: Offer, team: TeamBooks) -> LargerThanLimit | None:
    for above in team.limited_by:
        for model, limit in above.rules.limit.items():
            if offer.usage.get(model, 0) > limit:
                return LargerThanLimit(above.name, limit, offer.usage[model], model)
    return None
