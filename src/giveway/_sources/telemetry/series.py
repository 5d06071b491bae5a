"""dcgm-exporter's series, gathered by device and by the pod that they name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

GPU_UTIL, ENGINE = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
MEMORY = "DCGM_FI_DEV_FB_USED"
MAIN_SIGNALS = (GPU_UTIL, ENGINE)
"""Only these can show that a device is idle. Any signal can show that it is busy."""

SIGNALS = {
    **{f"DCGM_FI_DEV_{unit}_UTIL": 1 for unit in ("GPU", "MEM_COPY", "ENC", "DEC")},
    **{f"DCGM_FI_PROF_{unit}_ACTIVE": 100 for unit in ("GR_ENGINE", "SM", "PIPE_TENSOR", "DRAM")},
}
"""What each is multiplied by to give per cent."""

_HOST_LABELS = ("node", "kubernetes_node", "Hostname", "hostname")
_POD_LABELS = (
    ("exported_namespace", "exported_pod"),
    ("pod_namespace", "pod_name"),
    ("namespace", "pod"),
)
LABELS = (
    *("UUID", "uuid", "gpu", "GPU_I_ID", "GPU_I_PROFILE", "modelName"),
    *_HOST_LABELS,
    *(name for pair in _POD_LABELS for name in pair),
)
_OF_THE_CARD = f"{GPU_UTIL} of the card"
_ROUNDING = 1.01
_MOST_MIB = 1 << 24
_CLEARLY_BUSY = 50

Span = tuple[float, float]


class MeasuredDevice(NamedTuple):
    """A card, or with an `instance`, one of its MIG slices."""

    card: str
    instance: str = ""
    profile: str = ""


@dataclass(slots=True)
class SpanStats:
    """One series in one span. It is `spoilt` if a blank may be hiding a busy moment."""

    peaks: dict[str, float] = field(default_factory=dict)
    mean: float | None = None
    memory: int | None = None
    samples: int = 0
    spoilt: bool = False

    @property
    def can_show_idleness(self) -> bool:
        return not self.spoilt and any(signal in self.peaks for signal in MAIN_SIGNALS)

    @property
    def contradicts_itself(self) -> bool:
        main = [self.peaks[signal] for signal in MAIN_SIGNALS if signal in self.peaks]
        return bool(main) and min(main) == 0 and max(main) >= _CLEARLY_BUSY


@dataclass(slots=True, eq=False)
class DeviceSeries:
    """`pod` may be the exporter's own. `hosts` are names of its node, or of the exporter's pod."""

    device: MeasuredDevice
    pod: str | None
    hosts: set[str] = field(default_factory=set)
    model: str = ""
    stats: dict[int, SpanStats] = field(default_factory=dict)
    """By the number of the span."""

    def add(self, span: int, name: str, summary: str, value: float) -> None:
        """`summary` is max, avg or count. DCGM's blanks are huge numbers."""
        cell = self.stats.get(span) or self.stats.setdefault(span, SpanStats())
        if summary == "count":
            cell.samples = max(cell.samples, int(value) if 0 <= value < _MOST_MIB else 0)
        elif name == MEMORY:
            if 0 <= value < _MOST_MIB:
                cell.memory = max(cell.memory or 0, round(value))
        elif not 0 <= (busy := value * SIGNALS[name]) <= 100 * _ROUNDING:
            cell.spoilt |= name == GPU_UTIL and not self.device.instance
        elif name == GPU_UTIL and self.device.instance:
            # It is not valid under MIG, so it may veto, and no more.
            cell.peaks[_OF_THE_CARD] = max(cell.peaks.get(_OF_THE_CARD, 0), min(busy, 100))
        elif summary == "max":
            cell.peaks[name] = max(cell.peaks.get(name, 0), min(busy, 100))
        elif name in MAIN_SIGNALS:
            cell.mean = max(cell.mean or 0, min(busy, 100))


class Telemetry:
    """`spans` run from the oldest. A snapshot has one, of no length."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = spans
        self.warnings: list[str] = []
        self._tracks: dict[tuple[MeasuredDevice, str | None], DeviceSeries] = {}

    @property
    def is_snapshot(self) -> bool:
        return all(since == until for since, until in self.spans)

    def series_for(self, labels: Mapping[str, str]) -> DeviceSeries | None:
        hosts = [labels[name] for name in _HOST_LABELS if labels.get(name)]
        card = labels.get("UUID") or labels.get("uuid")
        if not card and not (hosts and labels.get("gpu")):
            return None
        card = card or f"{hosts[0]}/{labels['gpu']}"
        device = MeasuredDevice(card, labels.get("GPU_I_ID", ""), labels.get("GPU_I_PROFILE", ""))
        pods = [f"{labels.get(space, '')}/{labels[n]}" for space, n in _POD_LABELS if labels.get(n)]
        key = (device, pods[0] if pods else None)
        track = self._tracks.get(key) or self._tracks.setdefault(key, DeviceSeries(*key))
        track.hosts.update(hosts)
        track.model = labels.get("modelName") or track.model
        return track

    def all_series(self) -> list[DeviceSeries]:
        """Old exporters list a card beside its slices. While it is cut, it is no device."""
        cut: dict[str, set[int]] = {}
        for track in self._tracks.values():
            if track.device.instance:
                cut.setdefault(track.device.card, set()).update(track.stats or [0])
        found = []
        for track in self._tracks.values():
            if track.device.instance or not (spans := cut.get(track.device.card)):
                found.append(track)
            elif cells := {n: cell for n, cell in track.stats.items() if n not in spans}:
                found.append(replace(track, stats=cells))
        return found

    def all_warnings(self) -> list[str]:
        odd = {
            t.device
            for t in self.all_series()
            if any(c.contradicts_itself for c in t.stats.values())
        }
        said = (
            f"on {len(odd)} of the GPUs, one of {GPU_UTIL} and {ENGINE} stays at 0 while the other "
            "is high. They count as busy. Check the exporter."
        )
        return [*self.warnings, *[said] * bool(odd)]
