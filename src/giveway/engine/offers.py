"""The GPU models on which a job could run at all, were the fleet empty."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from giveway.engine.cluster import Cluster, Host
from giveway.engine.diagnosis import tally
from giveway.engine.room import CardModels, adjusted, largest_first, pick_cards
from giveway.engine.teams import TeamBooks
from giveway.model.reasons import CardsClosed, FitsNoNode, LargerThanLimit, Reason, TooLarge
from giveway.model.resources import ALL_MODELS, Amounts, Demand, Spot

_LARGEST_MEMO = 50_000


class Offer(NamedTuple):
    """One proposal of GPUs. Its `usage` names a model unless the job has to mix models."""

    models: frozenset[str]
    usage: Amounts


class Offers:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._memo: dict[Demand, list[Offer] | Reason] = {}

    def forget(self) -> None:
        self._memo.clear()

    def of(self, demand: Demand, team: TeamBooks) -> list[Offer] | Reason:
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

    def _find(self, demand: Demand) -> list[Offer] | Reason:
        cluster, gpus = self._cluster, demand.gpus
        if gpus > cluster.capacity[ALL_MODELS]:
            return TooLarge(gpus, cluster.capacity[ALL_MODELS])
        known = [model for model in cluster.capacity if model != ALL_MODELS and gpus]
        models = [model for model in known if model in demand.models or not demand.models]
        pure = [Offer(frozenset([model]), {ALL_MODELS: gpus, model: gpus}) for model in models]
        mixed = [Offer(frozenset(models), {ALL_MODELS: gpus})]
        # A job's slowest card sets its pace, so it mixes models only if no one model can hold it.
        for offers in (pure, mixed):
            if possible := [offer for offer in offers if self._fits(demand, offer, _all_cards)]:
                closed = cluster.capacity[ALL_MODELS] - cluster.open_capacity.get(ALL_MODELS, 0)
                if closed:
                    possible = [o for o in possible if self._fits(demand, o, _open_cards)]
                return possible or CardsClosed(closed)
        largest = largest_first(demand)[0]
        nodes = tally(cluster, demand, lambda host: host.capacity) if largest.terms else ()
        return FitsNoNode(largest.shape(), len(demand.parts), demand.models, nodes)

    def _fits(self, demand: Demand, offer: Offer, cards_of: Callable[[Host], CardModels]) -> bool:
        left = Counter(largest_first(demand))
        for host in self._cluster.hosts.values():
            room, models = host.capacity, cards_of(host)
            for part in [part for part in left if not host.suits.objection(part)]:
                before = left[part]
                while (
                    left[part]
                    and (cards := pick_cards(room, models, part, offer.models)) is not None
                ):
                    left[part] -= 1
                    room = adjusted(room, Spot(host.node.name, cards, part), -1)
                    if demand.parts_apart:
                        break
                if demand.parts_apart and left[part] < before:
                    break
            if not (left := +left):
                return True
        return False


def _all_cards(host: Host) -> CardModels:
    return [card.model for card in host.node.cards]


def _open_cards(host: Host) -> CardModels:
    return host.open_models


def _past_limit(offer: Offer, team: TeamBooks) -> LargerThanLimit | None:
    for above in team.limited_by:
        for model, limit in above.rules.limit.items():
            if offer.usage.get(model, 0) > limit:
                return LargerThanLimit(above.name, limit, offer.usage[model], model)
    return None
