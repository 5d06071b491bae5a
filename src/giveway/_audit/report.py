"""This module audits a fleet, and returns the JSON from which the table and the page are made."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import msgspec

from giveway._audit.findings.doubts import doubt_about_gaps, doubt_about_use
from giveway._audit.findings.finding import (
    TITLES,
    TITLES_ON_SLURM,
    Basis,
    Finding,
    FindingKind,
    UncountedGpus,
)
from giveway._audit.findings.pending import PendingJobAudit
from giveway._audit.findings.running import find_in_running_jobs
from giveway._audit.findings.slurm.free_gpus import WaitingJobAudit, drained_nodes
from giveway._audit.findings.utilization import Utilization, utilization_of
from giveway._audit.fleet import Fleet, RunningJob, SlurmFleet
from giveway._audit.past_report import past_report
from giveway._model.doubts import Figure, is_doubted
from giveway._model.gpu_models import models_named
from giveway._model.resources import WHOLE
from giveway._policy.prices import ASSUMED_PRICE, HOURS_IN_A_MONTH, Prices
from giveway._policy.schema import IdleRules
from giveway._protocol.units import count_of
from giveway._service.reports import Report, in_gpus


class _Pricing(NamedTuple):
    """This puts a monthly cost on GPUs, unless costs are in doubt."""

    prices: Prices
    is_in_doubt: bool

    def is_assumed(self, model: str) -> bool:
        return not self.is_in_doubt and self.prices.of(model).assumed

    def of_models(self, models: Collection[str]) -> list[Report]:
        if self.is_in_doubt:
            return []
        return [
            {"model": name, "price": self.prices.of(name).amount, "assumed": self.is_assumed(name)}
            for name in sorted(models)
        ]

    def sum_of(self, gpus: Mapping[str, int]) -> Report:
        hourly = sum(size / WHOLE * self.prices.of(model).amount for model, size in gpus.items())
        return {
            "gpus": in_gpus(sum(gpus.values())),
            "monthly_cost": None if self.is_in_doubt else round(hourly * HOURS_IN_A_MONTH, 2),
            "price_assumed": any(map(self.is_assumed, gpus)),
        }


def audit(fleet: Fleet, rules: IdleRules, prices: Prices) -> Report:
    """Find and price a fleet's waste. The report's keys are public."""
    utilizations = {job: utilization_of(job, fleet.spans, rules.below) for job in fleet.running}
    uncounted = UncountedGpus(fleet.running)
    findings = list(find_in_running_jobs(fleet, utilizations, rules, uncounted))
    notes = list(fleet.notes)
    if fleet.slurm:
        findings += _find_in_free_gpus(fleet.slurm, fleet.at, notes)
    else:
        findings += PendingJobAudit(fleet, uncounted).findings()
    past = fleet.slurm.past if fleet.slurm else None

    by_kind = {kind: [each for each in findings if each.kind is kind] for kind in FindingKind}
    wasted = [finding for finding in findings if finding.kind is not FindingKind.INVERTED]
    wasted_by_history = [finding for finding in wasted if finding.basis is Basis.HISTORY]

    held = _gpus_of(fleet.running)
    unmeasured = _gpus_of([job for job in fleet.running if utilizations[job] is None])
    doubts = [
        *fleet.doubts,
        *doubt_about_use(fleet, held.total(), unmeasured.total()),
        *doubt_about_gaps(fleet, utilizations, findings, rules),
    ]
    pricing = _Pricing(prices, is_in_doubt=is_doubted(doubts, Figure.COST))
    rows = [_row(finding, pricing) for finding in findings]
    models = {
        *fleet.gpus,
        *held,
        *(model for run in (past.runs if past else ()) for model in run.gpus),
    }
    unpriced_models = sorted(filter(pricing.is_assumed, models))
    # A program that looks for warnings in the notes alone is told of what was not seen, too.
    notes += [*_notes_on_prices(models, prices), *(each.text for each in fleet.doubts)]
    window = fleet.spans[-1][1] - fleet.spans[0][0] if fleet.spans else None
    return {
        "title": fleet.title,
        "at": fleet.at,
        "doubts": msgspec.to_builtins(doubts),
        "currency": prices.currency,
        "assumed_price": ASSUMED_PRICE if unpriced_models else None,
        "assumed_for": unpriced_models,
        "prices": pricing.of_models(models),
        "telemetry": _telemetry_kind(window),
        "window": window or None,
        "fleet": pricing.sum_of(fleet.gpus),
        "held": pricing.sum_of(held),
        "use_unknown": pricing.sum_of(+unmeasured),
        "mean_use": _mean_utilization(utilizations),
        "waiting_jobs": len(fleet.slurm.waiting if fleet.slurm else fleet.pending),
        "wasted": _total(wasted, pricing),
        "wasted_by_history": _total(wasted_by_history, pricing),
        "misdirected": _total(by_kind[FindingKind.INVERTED], pricing),
        "kinds": [
            {"kind": kind, "title": title, **_total(by_kind[kind], pricing)}
            for kind, title in (TITLES_ON_SLURM if fleet.slurm else TITLES).items()
        ],
        "findings": sorted(rows, key=_costliest_first),
        "past": past and past_report(past, rules, prices),
        "notes": notes,
    }


def _find_in_free_gpus(fleet: SlurmFleet, at: float, notes: list[str]) -> list[Finding]:
    waiting = WaitingJobAudit(fleet, at)
    findings = [*drained_nodes(fleet, at), *waiting.findings()]
    if job_ids := list(dict.fromkeys(waiting.unexplained)):
        notes.append(
            f"{count_of(len(job_ids), 'waiting job')}, such as {job_ids[0]}, would seem to fit on "
            "free GPUs. Slurm may be keeping those for a job of higher priority, or the job may "
            "have a constraint, so they are not counted."
        )
    return findings


def _notes_on_prices(models: Collection[str], prices: Prices) -> Iterator[str]:
    for model in prices.stated:
        if model != "default" and not models_named([model], models):
            yield f"no GPU is of model '{model}', so its price is not used."


def _costliest_first(row: Report) -> tuple[float, float, str]:
    return -(row["monthly_cost"] or 0), -row["gpus"], row["subject"]


def _row(finding: Finding, pricing: _Pricing) -> Report:
    return {
        "kind": finding.kind,
        "subject": finding.job_id,
        "team": finding.team,
        **pricing.sum_of(finding.gpus),
        "basis": finding.basis,
        "evidence": finding.evidence,
        "mend": finding.advice,
    }


def _total(findings: list[Finding], pricing: _Pricing) -> Report:
    gpus = sum((finding.gpus for finding in findings), Counter[str]())
    return {**pricing.sum_of(gpus), "findings": len(findings)}


def _gpus_of(jobs: list[RunningJob]) -> Counter[str]:
    gpus = Counter[str]()
    for job in jobs:
        for allocation in job.allocations:
            gpus[allocation.model] += allocation.gpus
    return gpus


def _mean_utilization(utilizations: dict[RunningJob, Utilization | None]) -> float | None:
    """Return the mean of the jobs that were measured, weighted by their GPUs."""
    means = [
        (job.gpus, utilization.mean)
        for job, utilization in utilizations.items()
        if utilization and utilization.mean is not None
    ]
    if not means:
        return None
    return round(sum(gpus * mean for gpus, mean in means) / sum(gpus for gpus, _ in means), 1)


def _telemetry_kind(window: float | None) -> str:
    if window is None:
        return "none"
    return "history" if window else "snapshot"
