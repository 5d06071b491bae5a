"""A fleet that is known only from dcgm-exporter's labels."""

from collections import Counter

from giveway._audit.fleet import Fleet, Holder, Seat
from giveway._model import mig
from giveway._model.resources import WHOLE
from giveway._sources.telemetry.attribution import Attribution
from giveway._sources.telemetry.series import DeviceSeries, MeasuredDevice, Telemetry

_NOTE = (
    "no list of nodes and pods was given, so pods are taken from the exporter's labels, "
    "and nothing is known of the queue."
)


def _size(track: DeviceSeries) -> int:
    return mig.slice_of(track.model, track.device.profile).size if track.device.instance else WHOLE


def fleet_of_exporter(telemetry: Telemetry, at: float) -> Fleet:
    attribution, last = Attribution(telemetry, (), {}), len(telemetry.spans) - 1
    current = [t for t in telemetry.all_series() if last in t.stats or telemetry.is_snapshot]
    devices = {track.device: track for track in current}
    gpus = Counter[str]()
    for track in devices.values():
        gpus[track.model] += _size(track)
    named = [track for track in current if track.pod and "dcgm-exporter" not in track.pod]
    sharers = Counter(track.device for track in named)
    by_pod: dict[str, dict[MeasuredDevice, DeviceSeries]] = {}
    for track in named:
        by_pod.setdefault(track.pod or "", {})[track.device] = track
    holders = [
        Holder(
            id=pod,
            team=pod.partition("/")[0],
            seats=[Seat("", t.model, 1, _size(t) // sharers[t.device]) for t in own.values()],
            steps=attribution.usage_of_devices(own),
            since=telemetry.spans[max(min(t.stats, default=0) for t in own.values())][0],
        )
        for pod, own in by_pod.items()
    ]
    notes = [_NOTE, *telemetry.all_warnings()]
    return Fleet(
        title="the exporter's GPUs",
        at=at,
        gpus=dict(gpus),
        holders=holders,
        spans=telemetry.spans,
        notes=notes,
    )
