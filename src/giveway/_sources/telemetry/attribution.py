"""Whose use a series shows. The exporter's labels are believed only as far as they can be true."""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from giveway._model.resources import Node, Task
from giveway._sources.telemetry.series import DeviceSeries, MeasuredDevice, SpanStats, Telemetry


class PodDevices(NamedTuple):
    """A pod's devices. Its node has `alike` of that kind. A `shared` one is a time-slice."""

    pod: str
    node: str
    devices: int
    devices_on_node: int
    shared: bool = False
    profile: str = ""


class SpanUsage(NamedTuple):
    """What a holder did in one span, in per cent. `cards` has each device's peak.

    Unless it is `whole`, it can show that the holder was busy, but not that it was idle. Unless it
    is the holder's `own`, it is of all the devices that the holder might be on.
    """

    peak: float
    is_complete: bool
    is_exclusive: bool
    mean: float | None
    memory: int | None
    samples: int
    peak_by_device: Mapping[MeasuredDevice, float]


def devices_of_pod(pod: str, node: Node, part: Task) -> PodDevices:
    cut = part.slice
    alike = sum(card.slice == cut for card in node.devices) // cut.replicas
    return PodDevices(pod, node.name, part.devices, max(alike, 1), cut.replicas > 1, cut.profile)


def gang_usage(steps: Sequence[SpanUsage | None]) -> SpanUsage | None:
    """Of a gang, which is as busy as its busiest rank."""
    known = [step for step in steps if step]
    if not known:
        return None
    means = [step.mean for step in known if step.mean is not None]
    memories = [step.memory for step in known if step.memory is not None]
    return SpanUsage(
        peak=max(step.peak for step in known),
        is_complete=len(known) == len(steps) and all(step.is_complete for step in known),
        is_exclusive=all(step.is_exclusive for step in known),
        mean=statistics.fmean(means) if len(means) == len(steps) else None,
        memory=max(memories) if len(memories) == len(steps) else None,
        samples=min(step.samples for step in known),
        peak_by_device={
            device: peak for step in known for device, peak in step.peak_by_device.items()
        },
    )


class Attribution:
    def __init__(
        self, telemetry: Telemetry, nodes: Collection[str], node_of_pod: Mapping[str, str]
    ) -> None:
        """`node_of_pod` has every bound pod, the exporters' too."""
        self.spans = telemetry.spans
        self._by_pod: dict[str | None, list[DeviceSeries]] = {}
        self._by_device: dict[MeasuredDevice, list[DeviceSeries]] = {}
        self._on_node: dict[str, set[MeasuredDevice]] = {}
        self._node_of_device: dict[MeasuredDevice, str] = {}
        self._strangers: set[str] = set()
        hosts = _unambiguous((pod.partition("/")[2], node) for pod, node in node_of_pod.items())
        hosts |= _unambiguous((node.partition(".")[0], node) for node in nodes)
        hosts |= {node: node for node in nodes}
        for track in telemetry.all_series():
            self._by_pod.setdefault(track.pod, []).append(track)
            self._by_device.setdefault(track.device, []).append(track)
        for device, tracks in self._by_device.items():
            names = [name for track in tracks for name in track.hosts]
            found = {hosts.get(name) or hosts.get(name.partition(".")[0]) for name in names}
            found = found - {None} if names else {node_of_pod.get(t.pod or "") for t in tracks}
            if names and not found:
                # Another cluster may have pods of the same names.
                self._node_of_device[device] = ""
                self._strangers.update(names * any(t.pod in node_of_pod for t in tracks))
            if len(known := [node for node in found if node]) == 1:
                self._node_of_device[device] = known[0]
                self._on_node.setdefault(known[0], set()).add(device)

    def warnings(self) -> list[str]:
        return [
            f"series that name pods of this cluster are ignored, since their host, such as "
            f"{host[:80]!r}, is none of its nodes. If it is another cluster's, give "
            "--prometheus-label. Else set NODE_NAME for the exporter."
            for host in sorted(self._strangers)[:1]
        ]

    def usage_of_pod(self, holding: PodDevices, since: float = 0) -> list[SpanUsage | None]:
        """One for each span. None is unknown, as is any span that was over by `since`."""
        named = [
            track
            for track in self._by_pod.get(holding.pod, ())
            if self._node_of_device.get(track.device, holding.node) == holding.node
        ]
        might_be_on = [
            device
            for device in self._on_node.get(holding.node, ())
            if bool(device.instance) == bool(holding.profile)
            and (holding.profile in ("", "unknown") or _same_size(device.profile, holding.profile))
        ]
        steps: list[SpanUsage | None] = []
        for span, (_, until) in enumerate(self.spans):
            devices = {track.device for track in named if span in track.stats}
            if until < since:
                steps.append(None)
            elif devices and not holding.shared:
                steps.append(self._step(devices, span, holding.devices, own=True))
            else:
                own = not holding.shared and holding.devices == holding.devices_on_node
                steps.append(
                    self._step({*might_be_on, *devices}, span, holding.devices_on_node, own=own)
                )
        return steps

    def usage_of_devices(self, devices: Collection[MeasuredDevice]) -> list[SpanUsage | None]:
        return [self._step(devices, n, len(devices), own=True) for n in range(len(self.spans))]

    def _step(
        self, devices: Iterable[MeasuredDevice], span: int, least: int, own: bool
    ) -> SpanUsage | None:
        """A device has several series in a span if its pod changed, or with one for each sharer."""
        cells: dict[MeasuredDevice, list[SpanStats]] = {}
        for device in devices:
            tracks = self._by_device.get(device, ())
            if found := [t.stats[span] for t in tracks if span in t.stats and t.stats[span].peaks]:
                cells[device] = found
        if not cells:
            return None
        cards = {d: max(max(cell.peaks.values()) for cell in found) for d, found in cells.items()}
        means = [_most(cell.mean for cell in found) for found in cells.values()]
        memories = [_most(cell.memory for cell in found) for found in cells.values()]
        whole = len(cells) >= least and all(
            cell.can_show_idleness for found in cells.values() for cell in found
        )
        return SpanUsage(
            peak=max(cards.values()),
            is_complete=whole,
            is_exclusive=own,
            mean=None if not whole or None in means else sum(filter(None, means)) / len(means),
            memory=None if None in memories else int(_most(memories) or 0),
            samples=min(max(cell.samples for cell in found) for found in cells.values()),
            peak_by_device=cards,
        )


def _most(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _same_size(one: str, other: str) -> bool:
    return (
        one.partition("gb")[0].rpartition("c.")[2] == other.partition("gb")[0].rpartition("c.")[2]
    )


def _unambiguous(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, node in pairs:
        found[name] = node if found.get(name, node) == node else ""
    return {name: node for name, node in found.items() if node}
