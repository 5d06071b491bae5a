"""This module reads how busy past runs were, from dcgm-exporter's series in Prometheus.

It reads a day at a time and keeps only stretches, so its memory does not grow with the samples.
"""

import bisect
import math
import statistics
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

from giveway._model.use import Stretch, UseRecorder
from giveway._protocol.units import show_duration
from giveway._sources.telemetry.attribution import SpanUsage
from giveway._sources.telemetry.prometheus import Prometheus, QueryRange
from giveway._sources.telemetry.series import Span, Telemetry

Key = TypeVar("Key", bound=Hashable)

_DAY = 86400
_STEPS = (300, 600, 900, 1800)
"""The lengths that a span may have. The first that keeps to _MOST_SPANS is taken."""
_MOST_SPANS = 500_000
"""Each GPU's spans count apart."""
_ENOUGH_SAMPLES = 0.8
"""A span with less than this fraction of the usual samples cannot show idleness."""
_ENOUGH_FOR_MEMORY = 0.8
"""A run's most memory is known only if it was measured in this fraction of its spans."""


class DayOfUse(NamedTuple, Generic[Key]):
    """This says whose use one day's series show."""

    usage_of: Callable[[Key, range], list[SpanUsage | None]]
    """It takes a run, and the indexes of some spans."""
    warnings: list[str]


class PastRun:
    """A PastRun gathers what was measured of one run. Its times are Unix times."""

    def __init__(self) -> None:
        self._recorder = UseRecorder()
        self._spans = 0
        self._spans_with_memory = 0
        self._most_memory = 0

    @property
    def stretches(self) -> list[Stretch]:
        return self._recorder.stretches()

    @property
    def memory(self) -> int:
        """The most MiB that it had in use on any one GPU, or 0 if that is not known."""
        is_known = self._spans_with_memory >= self._spans * _ENOUGH_FOR_MEMORY
        return self._most_memory if is_known else 0

    def add(self, span: Span, used: SpanUsage | None, least_samples: int) -> None:
        self._spans += 1
        if used is None:
            return
        is_complete = used.is_complete and used.samples >= least_samples
        self._recorder.add(*span, used.peak, is_complete=is_complete)
        if used.is_exclusive and used.memory is not None:
            self._spans_with_memory += 1
            self._most_memory = max(self._most_memory, used.memory)


class PastUse(NamedTuple, Generic[Key]):
    """This is what was measured of some runs."""

    runs: dict[Key, PastRun]
    step: int
    warnings: list[str]

    @property
    def is_empty(self) -> bool:
        return not any(run.stretches for run in self.runs.values())

    def assumption(self) -> str:
        return (
            "Use is read from dcgm-exporter's series, as the peak of each "
            f"{show_duration(self.step)} that lies within a run. A job that "
            "the series do not name is as busy as all the GPUs that it might have had."
        )


async def read_past_use(
    prometheus: Prometheus,
    periods: Mapping[Key, Span],
    gpu_seconds: float,
    attribute: Callable[[Telemetry, list[Key]], DayOfUse[Key]],
) -> PastUse[Key]:
    """Read each run's use in the spans that lie wholly within it. The others are shared.

    `attribute` is given each day's telemetry, and the runs of that day.
    """
    step = next((each for each in _STEPS if gpu_seconds / each <= _MOST_SPANS), _STEPS[-1])
    runs_by_day: dict[int, list[Key]] = {}
    for key, (start, end) in periods.items():
        if end - start >= step:
            for day in range(int(start // _DAY), math.ceil(end / _DAY)):
                runs_by_day.setdefault(day, []).append(key)

    runs: dict[Key, PastRun] = {}
    warnings: list[str] = []
    for day, keys in sorted(runs_by_day.items()):
        telemetry = await prometheus.read_peaks(QueryRange(day * _DAY, step, _DAY // step))
        spans = telemetry.spans
        least_samples = _least_samples(telemetry)
        day_of_use = attribute(telemetry, keys)
        warnings = warnings or day_of_use.warnings
        for key in keys:
            start, end = periods[key]
            first = bisect.bisect_left(spans, start, key=lambda span: span[0])
            within = range(first, bisect.bisect_right(spans, end, key=lambda span: span[1]))
            run = runs.get(key) or runs.setdefault(key, PastRun())
            for span, used in zip(within, day_of_use.usage_of(key, within), strict=True):
                run.add(spans[span], used, least_samples)
    return PastUse(runs, step, warnings)


def _least_samples(telemetry: Telemetry) -> int:
    counts = (stats.samples for series in telemetry.all_series() for stats in series.stats.values())
    return int(statistics.median(list(filter(None, counts)) or [0]) * _ENOUGH_SAMPLES)
