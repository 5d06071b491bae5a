"""This module sums up a running job's telemetry."""

import statistics
from typing import NamedTuple

from giveway._audit.fleet import RunningJob
from giveway._sources.telemetry.attribution import SpanUsage
from giveway._sources.telemetry.series import MeasuredDevice, Span

MIN_COVERAGE = 0.8
"""A span counts as measured throughout if its samples cover this much of it."""


class Utilization(NamedTuple):
    """This is how busy a job's GPUs have been, in per cent.

    `mean`, `peak_memory` and `idle_devices` need devices that are known to be the job's alone.
    """

    is_idle: bool
    """Whether it is idle in the latest span."""
    idle_for: float
    """The seconds for which it has been idle without a break. This is 0 in a snapshot."""
    measured_for: float
    """The seconds that samples cover. This is 0 in a snapshot."""
    peak: float
    mean: float | None
    peak_memory: int | None
    """The most that it has used of any one device, in MiB."""
    idle_devices: int
    """How many of its devices have never been busy."""


class _JobSpan(NamedTuple):
    """This is a span of telemetry during which a job ran."""

    usage: SpanUsage | None
    length: float
    running_for: float
    """The seconds of it for which the job ran."""

    def covered(self, sample_rate: float) -> float:
        """Return the seconds of the job's run that this span's samples cover."""
        if not self.usage or not self.usage.is_complete or not sample_rate:
            return 0
        return max(0, min(self.running_for, (self.usage.samples + 1) / sample_rate))


def utilization_of(job: RunningJob, spans: list[Span], idle_below: float) -> Utilization | None:
    """Return a job's utilization, or None if it is not known whether the job is busy now."""
    latest = job.usage[-1] if job.usage else None
    if latest is None:
        return None
    is_idle = latest.peak < idle_below
    if is_idle and not latest.is_complete:
        return None  # A device that was not measured may be busy.
    if not is_idle and not latest.is_exclusive:
        return None  # The work may be another job's.

    job_spans = [
        _JobSpan(usage, until - since, until - max(since, job.started_at))
        for (since, until), usage in zip(spans, job.usage, strict=True)
        if until >= job.started_at or since == until
    ]
    sample_rate = _usual_sample_rate(job_spans)
    exclusive = [
        (span.usage, span.covered(sample_rate))
        for span in job_spans
        if span.usage and span.usage.is_exclusive
    ]
    peaks = _peak_by_device([usage for usage, _ in exclusive])

    peak_memory = None
    idle_devices = 0
    if latest.is_exclusive and latest.is_complete:
        memories = [usage.memory for usage, _ in exclusive if usage.memory is not None]
        peak_memory = max(memories, default=None)
        idle_devices = sum(peaks.get(device, 100) < idle_below for device in latest.peak_by_device)

    # A snapshot has no rate and covers no time, so its values weigh the same.
    means = [
        (usage.mean, seconds if sample_rate else 1)
        for usage, seconds in exclusive
        if usage.mean is not None
    ]
    return Utilization(
        is_idle=is_idle,
        idle_for=_idle_for(job_spans, sample_rate, idle_below),
        measured_for=sum(seconds for _, seconds in exclusive),
        peak=max([latest.peak, *peaks.values()]),
        mean=_weighted_mean(means),
        peak_memory=peak_memory,
        idle_devices=idle_devices,
    )


def _usual_sample_rate(spans: list[_JobSpan]) -> float:
    """Return the median number of samples a second, or 0 for a snapshot."""
    rates = [span.usage.samples / span.length for span in spans if span.usage and span.length]
    return statistics.median_high(rates) if rates else 0


def _idle_for(spans: list[_JobSpan], sample_rate: float, idle_below: float) -> float:
    """Count back from the latest span, until one that is busy or has a gap in its samples."""
    seconds = 0.0
    for span in reversed(spans):
        if not span.usage or not span.usage.is_complete or span.usage.peak >= idle_below:
            break
        covered = span.covered(sample_rate)
        if covered < span.running_for * MIN_COVERAGE:
            return seconds + covered
        seconds += span.running_for
    return seconds


def _peak_by_device(usages: list[SpanUsage]) -> dict[MeasuredDevice, float]:
    peaks: dict[MeasuredDevice, float] = {}
    for usage in usages:
        for device, peak in usage.peak_by_device.items():
            peaks[device] = max(peak, peaks.get(device, 0))
    return peaks


def _weighted_mean(weighted: list[tuple[float, float]]) -> float | None:
    total_weight = sum(weight for _, weight in weighted)
    if not total_weight:
        return None
    return sum(value * weight for value, weight in weighted) / total_weight
