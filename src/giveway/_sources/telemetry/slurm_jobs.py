"""This module works out which Slurm job's use each series shows.

It goes by the exporter's label `hpc_job`, or else by the indexes of the job's GPUs. Failing both,
a job is judged by all the GPUs of its nodes, so it is idle only if they all are.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from giveway._sources.telemetry.attribution import Attribution, SpanUsage
from giveway._sources.telemetry.series import DeviceSeries, MeasuredDevice, Telemetry


class JobGpus(NamedTuple):
    """This says what is known of the GPUs that one run of a job holds."""

    ids: Collection[str]
    """Its raw id, which is SLURM_JOB_ID, and its id as users write it. A prolog may use either."""
    nodes: Collection[str]
    gpus: int
    """How many it holds over all of its nodes."""
    indexes: Mapping[str, Collection[int]] = {}
    """Its GPUs on each node. Only the controller knows these, and only while the job runs."""


class SlurmAttribution:
    """This matches a Telemetry's devices to a Slurm cluster's nodes, and so to its jobs."""

    def __init__(self, telemetry: Telemetry, gpus_of_node: Mapping[str, int]) -> None:
        self.spans = telemetry.spans
        self._gpus_of_node = gpus_of_node
        self._attribution = Attribution(telemetry, gpus_of_node, {})
        self._series_by_job: dict[str, list[DeviceSeries]] = {}
        self._index_of: dict[MeasuredDevice, str] = {}
        self._hosts: set[str] = set()
        for series in telemetry.all_series():
            self._series_by_job.setdefault(series.hpc_job, []).append(series)
            self._index_of[series.device] = series.index
            self._hosts.update(series.hosts)

    def warnings(self) -> list[str]:
        if not self._hosts or any(map(self._attribution.devices_on, self._gpus_of_node)):
            return []
        return [
            f"no series has the name of one of Slurm's nodes as its host. One has "
            f"{min(self._hosts)[:80]!r}. Have Prometheus add the label node, with Slurm's NodeName."
        ]

    def usage_of_job(self, job: JobGpus, since: float = 0) -> list[SpanUsage | None]:
        """Return a job's usage in each span. It is None if unknown, or if over before `since`."""
        later = [span for span, (_, until) in enumerate(self.spans) if until >= since]
        return [None] * (len(self.spans) - len(later)) + self.usage_in_spans(job, later)

    def usage_in_spans(self, job: JobGpus, spans: Iterable[int]) -> list[SpanUsage | None]:
        """Return a job's usage in the spans that have these indexes."""
        on_nodes = {device for node in job.nodes for device in self._attribution.devices_on(node)}
        # Another cluster has the same ids, so a label counts only on one of the job's own nodes.
        labelled = [
            series
            for job_id in job.ids
            for series in self._series_by_job.get(job_id, ())
            if series.device in on_nodes
        ]
        indexed = self._at_indexes(job)
        gpus_on_nodes = sum(self._gpus_of_node.get(node, 0) for node in job.nodes)
        usage_in_span = self._attribution.usage_in_span
        usages = []
        for span in spans:
            named = {series.device for series in labelled if span in series.stats}
            if own := named if len(named) >= job.gpus else named | indexed:
                usages.append(usage_in_span(own, span, job.gpus, is_exclusive=True))
            else:
                expected = max(job.gpus, gpus_on_nodes)
                holds_all = job.gpus == gpus_on_nodes
                usages.append(usage_in_span(on_nodes, span, expected, is_exclusive=holds_all))
        return usages

    def _at_indexes(self, job: JobGpus) -> set[MeasuredDevice]:
        """Return the devices at a job's indexes, or none if Slurm may number them otherwise."""
        devices: set[MeasuredDevice] = set()
        for node, indexes in job.indexes.items():
            on_node = self._attribution.devices_on(node)
            # Slurm counts MIG instances, and skips any card that is not in gres.conf.
            numbers = {self._index_of[device] for device in on_node}
            if any(device.instance for device in on_node):
                return set()
            if not numbers <= set(map(str, range(self._gpus_of_node.get(node, 0)))):
                return set()
            wanted = set(map(str, indexes))
            devices.update(device for device in on_node if self._index_of[device] in wanted)
        return devices
