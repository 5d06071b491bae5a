"""This module holds dcgm-exporter's series, grouped by device and by the pod that they name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

GPU_UTIL = "DCGM_FI_DEV_GPU_UTIL"
ENGINE_ACTIVE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
MEMORY = "DCGM_FI_DEV_FB_USED"

MAIN_SIGNALS = (GPU_UTIL, ENGINE_ACTIVE)
"""Only these can show that a device is idle. Any signal can show that it is busy."""

SIGNALS = {
    **{f"DCGM_FI_DEV_{unit}_UTIL": 1 for unit in ("GPU", "MEM_COPY", "ENC", "DEC")},
    **{f"DCGM_FI_PROF_{unit}_ACTIVE": 100 for unit in ("GR_ENGINE", "SM", "PIPE_TENSOR", "DRAM")},
}
"""The metrics that show activity, and what each is multiplied by to give per cent."""

_HOST_LABELS = ("node", "kubernetes_node", "Hostname", "hostname")
_POD_LABELS = (
    ("exported_namespace", "exported_pod"),
    ("pod_namespace", "pod_name"),
    ("namespace", "pod"),
)
LABELS = (
    *("UUID", "uuid", "gpu", "GPU_I_ID", "GPU_I_PROFILE", "modelName", "hpc_job"),
    *_HOST_LABELS,
    *(name for pair in _POD_LABELS for name in pair),
)
"""All the labels that are read. A query groups by these."""

_UTIL_OF_WHOLE_GPU = f"{GPU_UTIL} of the card"
# DCGM reports "no value" as a huge number, so anything above these is a blank.
_MAX_PER_CENT = 101
_MAX_AMOUNT = 1 << 24
_CLEARLY_BUSY = 50

Span = tuple[float, float]
"""When a span of time begins and ends."""


class MeasuredDevice(NamedTuple):
    """This identifies a whole GPU, or one of its MIG instances."""

    card: str
    """The GPU's UUID, or else its host and index."""
    instance: str = ""
    profile: str = ""


@dataclass(slots=True)
class SpanStats:
    """This sums up the samples of one device and pod in one span."""

    peaks: dict[str, float] = field(default_factory=dict)
    """The highest value of each signal, in per cent."""
    mean: float | None = None
    """The higher of the main signals' means."""
    memory: int | None = None
    """The most MiB in use."""
    samples: int = 0
    has_blank: bool = False
    """Whether a blank sample may be hiding a busy moment."""

    @property
    def can_show_idleness(self) -> bool:
        return not self.has_blank and any(signal in self.peaks for signal in MAIN_SIGNALS)

    @property
    def is_contradictory(self) -> bool:
        main = [self.peaks[signal] for signal in MAIN_SIGNALS if signal in self.peaks]
        return bool(main) and min(main) == 0 and max(main) >= _CLEARLY_BUSY


@dataclass(slots=True, eq=False)
class DeviceSeries:
    """A DeviceSeries is all the metrics that name one device, and one pod or one job of Slurm's."""

    device: MeasuredDevice
    pod: str | None
    """As namespace/name. This may be the exporter's own pod, and not the GPU's user."""
    hpc_job: str = ""
    """The id of a Slurm job, if the site's prolog tells the exporter."""
    index: str = ""
    """Its card's number on its node."""
    hosts: set[str] = field(default_factory=set)
    """The host names in its labels. Each is its node's, or the exporter's pod's."""
    model: str = ""
    stats: dict[int, SpanStats] = field(default_factory=dict)
    """By the index of the span."""

    def add(self, span: int, metric: str, aggregate: str, value: float) -> None:
        """Record the max, avg or count of a metric over one span."""
        stats = self.stats.get(span)
        if stats is None:
            stats = self.stats[span] = SpanStats()

        if aggregate == "count":
            if 0 <= value < _MAX_AMOUNT:
                stats.samples = max(stats.samples, int(value))
            return
        if metric == MEMORY:
            if 0 <= value < _MAX_AMOUNT:
                stats.memory = max(stats.memory or 0, round(value))
            return

        busy = value * SIGNALS[metric]
        if not 0 <= busy <= _MAX_PER_CENT:
            if metric == GPU_UTIL and not self.device.instance:
                stats.has_blank = True
            return
        busy = min(busy, 100)
        if metric == GPU_UTIL and self.device.instance:
            # Under MIG this signal is not valid, so it may show that a slice is busy but not idle.
            stats.peaks[_UTIL_OF_WHOLE_GPU] = max(stats.peaks.get(_UTIL_OF_WHOLE_GPU, 0), busy)
        elif aggregate == "max":
            stats.peaks[metric] = max(stats.peaks.get(metric, 0), busy)
        elif metric in MAIN_SIGNALS:
            stats.mean = max(stats.mean or 0, busy)


class Telemetry:
    """A Telemetry is what the exporters reported over a row of spans."""

    spans: list[Span]
    """Oldest first. A snapshot has one, of no length."""
    warnings: list[str]
    """The warnings that came with Prometheus' answers."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.warnings = []
        self._series: dict[tuple[MeasuredDevice, str | None, str], DeviceSeries] = {}

    @property
    def is_snapshot(self) -> bool:
        return all(since == until for since, until in self.spans)

    def series_for(self, labels: Mapping[str, str]) -> DeviceSeries | None:
        """Find or create the series for a sample's labels. Return None if they name no device."""
        hosts = [labels[name] for name in _HOST_LABELS if labels.get(name)]
        card = labels.get("UUID") or labels.get("uuid")
        if not card:
            if not (hosts and labels.get("gpu")):
                return None
            card = f"{hosts[0]}/{labels['gpu']}"
        device = MeasuredDevice(card, labels.get("GPU_I_ID", ""), labels.get("GPU_I_PROFILE", ""))
        pod = _pod_in(labels)
        job = labels.get("hpc_job", "")
        series = self._series.get((device, pod, job))
        if series is None:
            series = DeviceSeries(device, pod, job, labels.get("gpu", ""))
            self._series[device, pod, job] = series
        series.hosts.update(hosts)
        series.model = labels.get("modelName") or series.model
        return series

    def all_series(self) -> list[DeviceSeries]:
        """Return every series, but leave out a whole GPU for the spans in which it has slices.

        Old exporters list a GPU beside its MIG instances.
        """
        partitioned_spans: dict[str, set[int]] = {}
        for series in self._series.values():
            if series.device.instance:
                partitioned_spans.setdefault(series.device.card, set()).update(series.stats or [0])
        kept = []
        for series in self._series.values():
            partitioned = partitioned_spans.get(series.device.card)
            if series.device.instance or not partitioned:
                kept.append(series)
            elif rest := {n: stats for n, stats in series.stats.items() if n not in partitioned}:
                kept.append(replace(series, stats=rest))
        return kept

    def all_warnings(self) -> list[str]:
        """Return Prometheus' warnings, and one more if the main signals contradict each other."""
        warnings = list(self.warnings)
        contradictory = {
            series.device
            for series in self.all_series()
            if any(stats.is_contradictory for stats in series.stats.values())
        }
        if contradictory:
            warnings.append(
                f"on {len(contradictory)} of the GPUs, one of {GPU_UTIL} and {ENGINE_ACTIVE} stays "
                "at 0 while the other is high. They count as busy. Check the exporter."
            )
        return warnings


def _pod_in(labels: Mapping[str, str]) -> str | None:
    for namespace_label, pod_label in _POD_LABELS:
        if pod := labels.get(pod_label):
            return f"{labels.get(namespace_label, '')}/{pod}"
    return None
