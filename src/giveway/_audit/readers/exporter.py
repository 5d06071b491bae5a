"""This module builds a Fleet from dcgm-exporter's series alone, whose labels name the pods."""

from collections import Counter
from collections.abc import Iterator

from giveway._audit.fleet import Allocation, Fleet, RunningJob
from giveway._audit.readers.telemetry_doubts import doubts_about_telemetry
from giveway._model import mig
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._model.resources import WHOLE
from giveway._sources.telemetry.attribution import Attribution
from giveway._sources.telemetry.series import DeviceSeries, MeasuredDevice, SpanStats, Telemetry

_NOTE = (
    "no list of nodes and pods was given, so pods are identified by the exporter's labels, "
    "and pending jobs are unknown."
)
_NO_POD_IS_NAMED = Doubt(
    DoubtKind.UNLISTED,
    [Figure.HELD, Figure.WASTE],
    "No series names a pod, so a GPU counts as held only if it is busy or has memory in use. "
    "Give the cluster too, or run the exporter with DCGM_EXPORTER_KUBERNETES=true.",
)
_WAITING_JOBS_UNKNOWN = Doubt(
    DoubtKind.UNLISTED,
    [Figure.WASTE],
    "GPUs that are free while jobs wait cannot be found from telemetry. Give the cluster too.",
)
_MEMORY_OF_A_FREE_GPU = 1024
"""The driver itself may take up to so many MiB."""


def fleet_of_exporter(telemetry: Telemetry, at: float, idle_below: float) -> Fleet:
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
    with_pod = [series for series in current if _names_a_workload(series)]
    named = {series.device for series in with_pod}
    unnamed = [series for device, series in by_device.items() if device not in named]
    attribution = Attribution(telemetry, (), {})
    return Fleet(
        title="the exporter's GPUs",
        at=at,
        gpus=dict(gpus),
        running=[
            *_jobs_of_pods(with_pod, attribution),
            *_unnamed_jobs(unnamed, attribution, idle_below),
        ],
        spans=telemetry.spans,
        notes=[_NOTE, *telemetry.all_warnings()],
        doubts=[
            _WAITING_JOBS_UNKNOWN if with_pod else _NO_POD_IS_NAMED,
            *doubts_about_telemetry(telemetry),
        ],
    )


def _names_a_workload(series: DeviceSeries) -> bool:
    """Prometheus labels a GPU that no pod holds with the exporter's own pod."""
    name = (series.pod or "").partition("/")[2]
    return bool(name) and "dcgm-exporter" not in name and name not in series.hosts


def _jobs_of_pods(with_pod: list[DeviceSeries], attribution: Attribution) -> list[RunningJob]:
    pods_per_device = Counter[MeasuredDevice]()
    by_pod: dict[str, dict[MeasuredDevice, DeviceSeries]] = {}
    for series in with_pod:
        by_pod.setdefault(series.pod or "", {})[series.device] = series
    for by_device in by_pod.values():
        pods_per_device.update(by_device.keys())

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
            started_at=attribution.spans[first_span][0],
            allocations=allocations,
            usage=attribution.usage_of_devices(by_device),
        )
        jobs.append(job)
    return jobs


def _unnamed_jobs(
    unnamed: list[DeviceSeries], attribution: Attribution, idle_below: float
) -> Iterator[RunningJob]:
    """Yield a job for each GPU that is plainly in use, though no series says by whom."""

    def is_in_use(stats: SpanStats | None) -> bool:
        if stats is None:
            return False
        is_busy = any(peak >= idle_below for peak in stats.peaks.values())
        return is_busy or (stats.memory or 0) > _MEMORY_OF_A_FREE_GPU

    spans = attribution.spans
    for series in unnamed:
        first_span = len(spans)
        while is_in_use(series.stats.get(first_span - 1)):
            first_span -= 1
        if first_span == len(spans):
            continue
        name = series.device.card
        if series.device.instance:
            name += f" instance {series.device.instance}"
        yield RunningJob(
            id=f"{name} on {min(series.hosts)}" if series.hosts else name,
            team="unknown",
            started_at=spans[first_span][0],
            allocations=[Allocation(series.model, devices=1, gpus=_device_size(series))],
            usage=attribution.usage_of_devices([series.device]),
        )


def _device_size(series: DeviceSeries) -> int:
    if series.device.instance:
        return mig.slice_of(series.model, series.device.profile).size
    return WHOLE
