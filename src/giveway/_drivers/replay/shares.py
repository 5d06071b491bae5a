"""This module sizes jobs' shares of a card by the GPU memory that the history says they need."""

import math
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.replay.idle_metrics import gpu_seconds_below
from giveway._drivers.replay.scenario import Scenario, TraceJob
from giveway._model.resources import WHOLE, Request, share_holding
from giveway._protocol.units import count_of
from giveway._sources.records import FleetSpec, History, HistoryRecord

_NO_CARD_MEMORY = (
    "the nodes do not say how much memory their GPUs have. Give --nodes a CSV with a column "
    "gpu_memory"
)


class TierShares(NamedTuple):
    """This is a scenario in which the jobs have their tiers' shares, where those hold them."""

    scenario: Scenario
    crowded: float
    """The GPU-seconds in which such jobs used more than the share, or were not measured."""


class _CardMemory:
    """This knows the memory of the smallest card that a request may get."""

    def __init__(self, fleet: FleetSpec) -> None:
        self._by_model: dict[str, int] = {}
        for device in {device for node in fleet.nodes for device in node.devices}:
            known = self._by_model.get(device.model, device.memory)
            self._by_model[device.model] = min(known, device.memory)

    def share_needed(self, record: HistoryRecord, request: Request) -> int | None:
        """Return None unless the job's memory and that of all its possible cards is known."""
        card = min((self._by_model[model] for model in request.models or self._by_model), default=0)
        if not (card and record.gpu_memory):
            return None
        return min(WHOLE, share_holding(math.ceil(record.gpu_memory), card))


def grow_shares_to_memory(
    requests: list[tuple[HistoryRecord, Request]], fleet: FleetSpec, history: History
) -> None:
    """Enlarge each share that is too small for its job's memory on these cards, and say so."""
    cards = _CardMemory(fleet)
    shared = grown = unknown = 0
    for position, (record, request) in enumerate(requests):
        if not 0 < record.request.gpus < 1 or len(request.tasks) > 1:
            continue
        shared += 1
        needed = cards.share_needed(record, request)
        if needed is None:
            unknown += bool(record.gpu_memory)
        elif needed > request.gpus:
            requests[position] = (record, _with_share(request, needed))
            grown += 1
    if shared:
        history.assumptions.append(
            f"A share or a slice of a card ({count_of(shared, 'job')}) is replayed as that "
            "fraction of a whole card. Such a job runs as long as it did, whoever shares the card: "
            "a replay cannot know how much they would slow each other."
        )
    if grown:
        history.assumptions.append(
            f"The share of {count_of(grown, 'job')} is enlarged to hold its GPU memory."
        )
    if unknown:
        history.notes.append(
            f"the GPU memory of {count_of(unknown, 'job')} with a share is not checked, since "
            f"{_NO_CARD_MEMORY}."
        )


def with_tier_shares(scenario: Scenario) -> TierShares:
    """Give a tier's `share` to its jobs of one whole card, if their memory is known to fit."""
    shares = {tier.name: tier.share for tier in scenario.policy.tiers if tier.share}
    if not shares:
        return TierShares(scenario, 0.0)
    cards = _CardMemory(scenario.fleet)
    jobs = []
    kept_whole: Counter[str] = Counter()
    moved = 0
    crowded = 0.0
    for traced in scenario.jobs:
        share = shares.get(traced.job.tier, WHOLE)
        request = traced.job.request
        if share < WHOLE and request.gpus == WHOLE and len(request.tasks) == 1:
            if why := _why_whole(traced, share, cards):
                kept_whole[why] += 1
            else:
                moved += 1
                within = gpu_seconds_below([traced], math.nextafter(100 * share / WHOLE, math.inf))
                crowded += traced.record.duration - within
                job = replace(traced.job, request=_with_share(request, share))
                jobs.append(replace(traced, job=job))
                continue
        jobs.append(traced)

    notes = [
        f"the tier's share is not applied to {count_of(count, 'job')}, since {why}."
        for why, count in kept_whole.items()
    ]
    if moved:
        notes.append(
            f"the tier's share replaces a whole card for {count_of(moved, 'job')} whose memory "
            "fits it, under the policy alone. No job runs slower for that in a replay."
        )
    return TierShares(scenario._replace(jobs=jobs, notes=scenario.notes + notes), crowded)


def _why_whole(traced: TraceJob, share: int, cards: _CardMemory) -> str | None:
    if not traced.record.gpu_memory:
        return "the history does not have the GPU memory that is needed"
    needed = cards.share_needed(traced.record, traced.job.request)
    if needed is None:
        return _NO_CARD_MEMORY
    return "it holds less GPU memory than is needed" if needed > share else None


def _with_share(request: Request, share: int) -> Request:
    return replace(request, tasks=(replace(request.tasks[0], share=share),))
