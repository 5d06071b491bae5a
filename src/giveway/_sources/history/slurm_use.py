"""This module adds to sacct's history what Prometheus knows of its jobs' use of their GPUs."""

import re
import time
from functools import partial

from giveway._model.use import excerpt
from giveway._protocol.units import MAX_GPUS_PER_NODE
from giveway._slurm.runs import Run
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.past_use import DayOfUse, read_past_use
from giveway._sources.records import FleetSpec, History, MeasuredUse
from giveway._sources.slurm.allocations import SACCT_COMMAND
from giveway._sources.slurm.runs import period_of, read_runs
from giveway._sources.telemetry.attribution import SpanUsage
from giveway._sources.telemetry.prometheus import Prometheus, PrometheusAccess
from giveway._sources.telemetry.series import Telemetry
from giveway._sources.telemetry.slurm_jobs import JobGpus, SlurmAttribution

_SUSPENDED_FOR = 60
"""A run that lasted this much longer than its elapsed time was suspended, and so looks idle."""
_LONGEST_LOOK_BACK = 400 * 86400
_BARE_ID = re.compile(r"(?:.*/)?([^@#]*).*")
"""A history tells runs with one id apart by their cluster, their submission or a number."""
_NOTHING_MEASURED = (
    "Prometheus shows no job's use of its GPUs. It needs dcgm-exporter's series from that time, "
    "with Slurm's names of nodes, and either the label hpc_job or those nodes in --nodes."
)


def runs_to_measure(file: TextFile) -> list[Run]:
    """Return the runs of sacct's output, or fail if they cannot be matched with any series."""
    accounts = read_runs(file)
    if accounts.has_local_times:
        file.fail(
            "its times have no zone, so they cannot be matched with Prometheus' series. Export it "
            f"with: {SACCT_COMMAND}"
        )
    if not any(run.nodes for run in accounts.runs):
        file.fail(f"it does not say where the jobs ran. Export it with: {SACCT_COMMAND}")
    return accounts.runs


async def add_slurm_use(
    history: History, runs: list[Run], fleet: FleetSpec, access: PrometheusAccess
) -> None:
    now = time.time()
    periods = {}
    for number, run in enumerate(runs):
        start, end = period_of(run)
        if end - start <= run.elapsed + _SUSPENDED_FOR:
            periods[number] = (max(start, now - _LONGEST_LOOK_BACK), min(end, now))
    # On a node of unknown size, only the exporter's label can show that a job is idle.
    sizes = {node: MAX_GPUS_PER_NODE for run in runs for node in run.nodes}
    sizes |= {node.name: len(node.devices) for node in fleet.nodes if node.name in sizes}
    async with Prometheus(access) as prometheus:
        attribute = partial(_attribute, runs, sizes)
        past = await read_past_use(prometheus, periods, history.gpu_seconds, attribute)
        history.notes += [*prometheus.warnings, *past.warnings]
    if past.is_empty:
        history.notes.append(_NOTHING_MEASURED)
        return

    history.assumptions.append(past.assumption())
    measured = {(runs[number].id, runs[number].start): run for number, run in past.runs.items()}
    for record in history.records:
        start = (record.start or 0) + (history.origin or 0)
        if found := measured.get((_BARE_ID.sub(r"\1", record.id, count=1), start)):
            stretches = excerpt(found.stretches, start, start + record.duration, to=0)
            record.use = MeasuredUse.of(stretches, step=past.step)
            record.gpu_memory = found.memory
            if "+" in record.id:  # A server spares a heterogeneous job, as if it were a service.
                record.metadata = record.metadata._replace(serving=True)


def _attribute(
    runs: list[Run], sizes: dict[str, int], telemetry: Telemetry, _: list[int]
) -> DayOfUse[int]:
    attribution = SlurmAttribution(telemetry, sizes)

    def usage_of(number: int, spans: range) -> list[SpanUsage | None]:
        run = runs[number]
        gpus = JobGpus({run.id, run.raw_id}, run.nodes, run.tres.gpus)
        return attribution.usage_in_spans(gpus, spans)

    return DayOfUse(usage_of, attribution.warnings())
