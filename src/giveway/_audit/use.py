"""What a holder's telemetry comes to."""

import statistics
from typing import NamedTuple

from giveway._audit.fleet import Holder
from giveway._sources.telemetry.attribution import SpanUsage
from giveway._sources.telemetry.series import MeasuredDevice, Span

_WELL_COVERED = 0.8


class Use(NamedTuple):
    """`seconds` have been measured, the last `quiet_for` of them idle. Both are 0 in a snapshot.

    `mean`, `memory` and `quiet_cards` are known only where the devices are known to be its own.
    """

    is_quiet: bool
    quiet_for: float
    seconds: float
    peak: float
    mean: float | None
    memory: int | None
    quiet_cards: int


def use_of(holder: Holder, spans: list[Span], below: float) -> Use | None:
    """None unless it is known whether the holder is busy now."""
    last = holder.steps[-1] if holder.steps else None
    if last is None or not (last.is_complete if last.peak < below else last.is_exclusive):
        return None
    lived = [
        (step, until - since, until - max(since, holder.since))
        for (since, until), step in zip(spans, holder.steps, strict=True)
        if until >= holder.since or since == until
    ]
    rates = [step.samples / length for step, length, _ in lived if step and length]
    rate = statistics.median_high(rates or [0])

    def covered(step: SpanUsage | None, alive: float) -> float:
        return (
            max(0, min(alive, (step.samples + 1) / rate))
            if step and step.is_complete and rate
            else 0
        )

    quiet_for = 0.0
    for step, _, alive in reversed(lived):
        if not step or not step.is_complete or step.peak >= below:
            break
        is_covered = covered(step, alive) >= alive * _WELL_COVERED
        quiet_for += alive if is_covered else covered(step, alive)
        if not is_covered:
            break
    known = [(step, covered(step, alive)) for step, _, alive in lived if step and step.is_exclusive]
    seconds = sum(weight for _, weight in known)
    weighed = [(s.mean, weight if rate else 1) for s, weight in known if s.mean is not None]
    total = sum(weight for _, weight in weighed)
    memories = [step.memory for step, _ in known if step.memory is not None]
    peaks: dict[MeasuredDevice, float] = {}
    for step, _ in known:
        peaks |= {card: max(peak, peaks.get(card, 0)) for card, peak in step.peak_by_device.items()}
    is_known = last.is_exclusive and last.is_complete
    return Use(
        is_quiet=last.peak < below,
        quiet_for=quiet_for,
        seconds=seconds,
        peak=max([last.peak, *peaks.values()]),
        mean=sum(mean * weight for mean, weight in weighed) / total if total else None,
        memory=max(memories) if is_known and memories else None,
        quiet_cards=sum(peaks.get(card, 100) < below for card in last.peak_by_device)
        if is_known
        else 0,
    )
