"""This module builds a Fleet from dcgm-exporter's series alone, whose labels name the pods."""

from collections import Counter

from giveway._audit.fleet import Allocation, Fleet, RunningJob
from giveway._model import mig
from giveway._model.resources import WHOLE
from giveway._sources.telemetry.attribution import Attribution
from giveway._sources.telemetry.series import DeviceSeries, MeasuredDevice, Telemetry

_NOTE = (
    "no list of nodes and pods was given, so pods are identified by the exporter's labels, "
    "and pending jobs are unknown."
)


def fleet_of_exporter(telemetry: Telemetry, at: float) -> Fleet:
    latest_span = len(telemetry.spans) - 1
    current = [
        series
        for series in telemetry.all_series()
        if telemetry.is_snapshot or latest_span in series.stats
    ]
    by_device = {series.device: series for series in current}
    gpus = Counter[str]()
    for series in by_device.values():
        gpus[series.model] += _device_size(series)
    return Fleet(
        title="the exporter's GPUs",
        at=at,
        gpus=dict(gpus),
        running=_running_jobs(current, telemetry),
        spans=telemetry.spans,
        notes=[_NOTE, *telemetry.all_warnings()],
    )


def _running_jobs(current: list[DeviceSeries], telemetry: Telemetry) -> list[RunningJob]:
    pods_per_device = Counter[MeasuredDevice]()
    by_pod: dict[str, dict[MeasuredDevice, DeviceSeries]] = {}
    for series in current:
        # Prometheus labels a GPU that no pod holds with the exporter's own pod.
        if series.pod and "dcgm-exporter" not in series.pod:
            pods_per_device[series.device] += 1
            by_pod.setdefault(series.pod, {})[series.device] = series

    attribution = Attribution(telemetry, (), {})
    jobs = []
    for pod_id, by_device in by_pod.items():
        first_span = max(min(series.stats, default=0) for series in by_device.values())
        allocations = [
            Allocation(
                series.model, devices=1, gpus=_device_size(series) // pods_per_device[device]
            )
            for device, series in by_device.items()
        ]
        job = RunningJob(
            id=pod_id,
            team=pod_id.partition("/")[0],
            started_at=telemetry.spans[first_span][0],
            allocations=allocations,
            usage=attribution.usage_of_devices(by_device),
        )
        jobs.append(job)
    return jobs


def _device_size(series: DeviceSeries) -> int:
    if series.device.instance:
        return mig.slice_of(series.model, series.device.profile).size
    return WHOLE
