"""This module finds the running jobs whose waste an audit may have missed, for lack of samples."""

from collections.abc import Iterator

from giveway._audit.findings.finding import Finding
from giveway._audit.findings.utilization import Utilization
from giveway._audit.fleet import Fleet, RunningJob
from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._policy.schema import IdleRules
from giveway._protocol.units import count_of, show_duration
from giveway._service.reports import in_gpus

_MOSTLY = 0.5
"""The mean use is in doubt if more than this fraction of the GPUs held was not measured."""


def doubt_about_use(fleet: Fleet, held: int, unmeasured: int) -> Iterator[Doubt]:
    if not unmeasured or any(doubt.kind is DoubtKind.VIRTUAL_GPUS for doubt in fleet.doubts):
        return
    text = (
        f"The use of {round(in_gpus(unmeasured), 2):,g} of the "
        f"{count_of(round(in_gpus(held), 2), 'GPU')} held is unknown, so idleness among them is "
        "not counted."
    )
    if not fleet.spans:
        text += " Give --prometheus or --dcgm."
    figures = [Figure.WASTE]
    if unmeasured > held * _MOSTLY:
        figures.append(Figure.USE)
    yield Doubt(DoubtKind.UNMEASURED, figures, text)


def doubt_about_gaps(
    fleet: Fleet,
    utilizations: dict[RunningJob, Utilization | None],
    findings: list[Finding],
    rules: IdleRules,
) -> Iterator[Doubt]:
    """Find old jobs that were never seen busy, but have too few samples to be called idle."""
    found = {finding.job_id for finding in findings}
    jobs = [
        job.id
        for job, utilization in utilizations.items()
        if utilization
        and utilization.peak < rules.below
        and fleet.at - job.started_at >= rules.after
        and job.id not in found
    ]
    if jobs:
        text = (
            f"Telemetry does not cover the last {show_duration(rules.after)} of "
            f"{count_of(len(jobs), 'job')}, such as {jobs[0]}. Such a job was idle whenever it was "
            "measured, but is not counted. Check the exporter and Prometheus."
        )
        yield Doubt(DoubtKind.UNMEASURED, [Figure.WASTE], text)
