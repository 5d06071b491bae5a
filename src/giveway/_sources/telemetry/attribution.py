"""This module works out which pod's use each series shows.

An exporter may name the wrong pod, or none. So a series that names a pod is believed only if its
device can be on that pod's node. Failing that, a pod is judged by all the devices it might be on.
The GPUs of a ResourceClaim are known by their UUIDs, so for those no series has to name a pod.
"""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from giveway._model.resources import Node, Task
from giveway._sources.telemetry.claimed_gpus import ClaimedGpus, instance_size
from giveway._sources.telemetry.series import DeviceSeries, MeasuredDevice, SpanStats, Telemetry

_OTHER_CLUSTER = ""
"""This stands for the node of a device whose host is not in this cluster."""


class PodDevices(NamedTuple):
    """This says how many devices a pod holds, and of what kind. Kubernetes does not say which."""

    pod: str
    node: str
    devices: int
    devices_on_node: int
    """How many devices of that kind its node has, not counting time-sliced replicas apart."""
    shared: bool = False
    """Whether it holds time-slices, so that other pods may use the same devices."""
    profile: str = ""
    """The MIG profile, if it holds MIG instances."""


class SpanUsage(NamedTuple):
    """This is how much a pod or a job used its devices in one span. Activity is in per cent."""

    peak: float
    is_complete: bool
    """Whether every device was measured. If not, this can show it to be busy, but not idle."""
    is_exclusive: bool
    """Whether the devices are its own alone. If not, they are all those that it might be on."""
    mean: float | None
    memory: int | None
    """The most MiB in use on any one device."""
    samples: int
    """The number of samples of the device that has fewest."""
    peak_by_device: Mapping[MeasuredDevice, float]


def devices_of_pod(pod: str, node: Node, task: Task) -> PodDevices:
    replicas = task.slice.replicas
    same_kind = [device for device in node.devices if device.slice == task.slice]
    return PodDevices(
        pod=pod,
        node=node.name,
        devices=task.devices,
        devices_on_node=max(len(same_kind) // replicas, 1),
        shared=replicas > 1,
        profile=task.slice.profile,
    )


def gang_usage(pods: Sequence[SpanUsage | None]) -> SpanUsage | None:
    """Combine the usage of a gang's pods in one span. A gang is as busy as its busiest pod."""
    known = [usage for usage in pods if usage]
    if not known:
        return None
    means = [usage.mean for usage in known if usage.mean is not None]
    memories = [usage.memory for usage in known if usage.memory is not None]
    return SpanUsage(
        peak=max(usage.peak for usage in known),
        is_complete=len(known) == len(pods) and all(usage.is_complete for usage in known),
        is_exclusive=all(usage.is_exclusive for usage in known),
        mean=statistics.fmean(means) if len(means) == len(pods) else None,
        memory=max(memories) if len(memories) == len(pods) else None,
        samples=min(usage.samples for usage in known),
        peak_by_device={
            device: peak for usage in known for device, peak in usage.peak_by_device.items()
        },
    )


def usage_together(parts: Iterable[list[SpanUsage | None]]) -> list[SpanUsage | None]:
    """Combine, span by span, the usage of a gang's pods or of a pod's several GPUs."""
    return [gang_usage(in_span) for in_span in zip(*parts, strict=True)]


class Attribution:
    """An Attribution matches a Telemetry's devices to a cluster's nodes, and so to its pods.

    `node_of_pod` must have every bound pod, the exporters' too.
    """

    def __init__(
        self, telemetry: Telemetry, nodes: Collection[str], node_of_pod: Mapping[str, str]
    ) -> None:
        self.spans = telemetry.spans
        self._series_by_pod: dict[str | None, list[DeviceSeries]] = {}
        self._series_by_device: dict[MeasuredDevice, list[DeviceSeries]] = {}
        self._devices_by_node: dict[str, set[MeasuredDevice]] = {}
        self._devices_by_card: dict[str, list[MeasuredDevice]] = {}
        self._node_of_device: dict[MeasuredDevice, str] = {}
        self._unknown_hosts: set[str] = set()
        for series in telemetry.all_series():
            self._series_by_pod.setdefault(series.pod, []).append(series)
            self._series_by_device.setdefault(series.device, []).append(series)
        node_of_host = _node_of_host(nodes, node_of_pod)
        for device in self._series_by_device:
            self._devices_by_card.setdefault(device.card, []).append(device)
            self._locate(device, node_of_host, node_of_pod)

    def _locate(
        self,
        device: MeasuredDevice,
        node_of_host: Mapping[str, str],
        node_of_pod: Mapping[str, str],
    ) -> None:
        """Find a device's node by the hosts that its series name, or else by their pods."""
        all_series = self._series_by_device[device]
        hosts = [host for series in all_series for host in series.hosts]
        if hosts:
            candidates = {
                node_of_host.get(host) or node_of_host.get(host.partition(".")[0]) for host in hosts
            }
        else:
            candidates = {node_of_pod.get(series.pod or "") for series in all_series}
        nodes = [node for node in candidates if node]
        if len(nodes) == 1:
            self._node_of_device[device] = nodes[0]
            self._devices_by_node.setdefault(nodes[0], set()).add(device)
        elif hosts and candidates == {None}:
            # Another cluster may have pods of the same names.
            self._node_of_device[device] = _OTHER_CLUSTER
            if any(series.pod in node_of_pod for series in all_series):
                self._unknown_hosts.update(hosts)

    def devices_on(self, node: str) -> Collection[MeasuredDevice]:
        return self._devices_by_node.get(node, ())

    def warnings(self) -> list[str]:
        if not self._unknown_hosts:
            return []
        example = min(self._unknown_hosts)[:80]
        return [
            "series that name pods of this cluster are ignored, since their host, such as "
            f"{example!r}, is none of its nodes. If it is another cluster's, give "
            "--prometheus-label. Otherwise, set NODE_NAME for the exporter."
        ]

    def usage_of_pod(self, held: PodDevices, since: float = 0) -> list[SpanUsage | None]:
        """Return a pod's usage in each span. It is None if unknown, or if over before `since`."""
        later = [span for span, (_, until) in enumerate(self.spans) if until >= since]
        return [None] * (len(self.spans) - len(later)) + self.usage_of_pod_in(held, later)

    def usage_of_pod_in(self, held: PodDevices, spans: Iterable[int]) -> list[SpanUsage | None]:
        """Return a pod's usage in the spans that have these indexes."""
        naming_the_pod = [
            series
            for series in self._series_by_pod.get(held.pod, ())
            if self._node_of_device.get(series.device, held.node) == held.node
        ]
        possible = [
            device
            for device in self._devices_by_node.get(held.node, ())
            if _is_of_kind(device, held.profile)
        ]
        holds_all = not held.shared and held.devices == held.devices_on_node
        usages: list[SpanUsage | None] = []
        for span in spans:
            named = {series.device for series in naming_the_pod if span in series.stats}
            if named and not held.shared:
                usage = self.usage_in_span(named, span, held.devices, is_exclusive=True)
            else:
                devices = {*possible, *named}
                usage = self.usage_in_span(
                    devices, span, held.devices_on_node, is_exclusive=holds_all
                )
            usages.append(usage)
        return usages

    def usage_of_claimed(self, gpus: ClaimedGpus, since: float = 0) -> list[SpanUsage | None]:
        """Return the usage of a claim's card or slices in each span, as for a pod."""
        on_card = self._devices_by_card.get(gpus.card, ())
        devices = [device for device in on_card if _is_of_kind(device, gpus.profile)]
        return [
            None
            if until < since
            else self.usage_in_span(devices, span, gpus.devices, is_exclusive=gpus.is_exclusive)
            for span, (_, until) in enumerate(self.spans)
        ]

    def shows_sharing(self, holders: Iterable[PodDevices]) -> bool:
        """Return whether pods that seem to hold whole GPUs of one node are seen on parts of cards.

        A card may change hands within a span, so the sign is that there are too few cards for all.
        """
        latest_span = len(self.spans) - 1
        cards: set[str] = set()
        expected = 0
        for held in holders:
            named = {
                series.device
                for series in self._series_by_pod.get(held.pod, ())
                if latest_span in series.stats
                and self._node_of_device.get(series.device) == held.node
            }
            cards.update(device.card for device in named)
            expected += min(held.devices, len(named))
        return len(cards) < expected

    def usage_of_devices(self, devices: Collection[MeasuredDevice]) -> list[SpanUsage | None]:
        """Return the usage of known devices in each span."""
        return [
            self.usage_in_span(devices, span, len(devices), is_exclusive=True)
            for span in range(len(self.spans))
        ]

    def usage_in_span(
        self, devices: Iterable[MeasuredDevice], span: int, expected: int, *, is_exclusive: bool
    ) -> SpanUsage | None:
        """Sum up devices in one span. The result is complete if `expected` have measurements."""
        # A device has several series in a span if its pod changed, or if pods share it.
        measured: dict[MeasuredDevice, list[SpanStats]] = {}
        for device in devices:
            group = [
                series.stats[span]
                for series in self._series_by_device.get(device, ())
                if span in series.stats and series.stats[span].peaks
            ]
            if group:
                measured[device] = group
        if not measured:
            return None

        groups = measured.values()
        peak_by_device = {
            device: max(max(stats.peaks.values()) for stats in group)
            for device, group in measured.items()
        }
        is_complete = len(measured) >= expected and all(
            stats.can_show_idleness for group in groups for stats in group
        )
        means = [_max_known(stats.mean for stats in group) for group in groups]
        memories = [_max_known(stats.memory for stats in group) for group in groups]
        has_mean = is_complete and None not in means
        return SpanUsage(
            peak=max(peak_by_device.values()),
            is_complete=is_complete,
            is_exclusive=is_exclusive,
            mean=sum(filter(None, means)) / len(means) if has_mean else None,
            memory=None if None in memories else int(_max_known(memories) or 0),
            samples=min(max(stats.samples for stats in group) for group in groups),
            peak_by_device=peak_by_device,
        )


def _max_known(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _is_of_kind(device: MeasuredDevice, profile: str) -> bool:
    """Return whether a device could be one with this MIG profile, or with "" a whole GPU."""
    if not profile:
        return not device.instance
    if not device.instance:
        return False
    return profile == "unknown" or instance_size(device.profile) == instance_size(profile)


def _node_of_host(nodes: Collection[str], node_of_pod: Mapping[str, str]) -> dict[str, str]:
    """Map what an exporter may call its host: its pod's name, or its node's, short or in full."""
    by_pod_name = _unambiguous((pod.partition("/")[2], node) for pod, node in node_of_pod.items())
    by_short_name = _unambiguous((node.partition(".")[0], node) for node in nodes)
    return by_pod_name | by_short_name | {node: node for node in nodes}


def _unambiguous(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each name to its node, leaving out names that go with several."""
    nodes: dict[str, str] = {}
    for name, node in pairs:
        nodes[name] = node if nodes.get(name, node) == node else ""
    return {name: node for name, node in nodes.items() if node}
