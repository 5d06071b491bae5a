"""This module audits a fleet, and returns the JSON from which the table and the page are made."""

from collections import Counter
from collections.abc import Mapping

from giveway._audit.findings.finding import TITLES, Basis, Finding, FindingKind, UncountedGpus
from giveway._audit.findings.pending import PendingJobAudit
from giveway._audit.findings.running import find_in_running_jobs
from giveway._audit.findings.utilization import Utilization, utilization_of
from giveway._audit.fleet import Fleet, RunningJob
from giveway._model.resources import WHOLE
from giveway._policy.prices import ASSUMED_PRICE, HOURS_IN_A_MONTH, Prices
from giveway._policy.schema import IdleRules
from giveway._service.reports import Report, in_gpus


def audit(fleet: Fleet, rules: IdleRules, prices: Prices) -> Report:
    """Find and price a fleet's waste. The report's keys are public."""
    utilizations = {job: utilization_of(job, fleet.spans, rules.below) for job in fleet.running}
    uncounted = UncountedGpus(fleet.running)
    findings = list(find_in_running_jobs(fleet, utilizations, rules, uncounted))
    findings += PendingJobAudit(fleet, uncounted).findings()

    by_kind = {kind: [finding for finding in findings if finding.kind is kind] for kind in TITLES}
    wasted = [finding for finding in findings if finding.kind is not FindingKind.INVERTED]
    wasted_by_history = [finding for finding in wasted if finding.basis is Basis.HISTORY]
    rows = [_row(finding, prices) for finding in findings]

    held = _gpus_of(fleet.running)
    unmeasured = _gpus_of([job for job in fleet.running if utilizations[job] is None])
    unpriced_models = sorted(model for model in fleet.gpus | held if prices.of(model).assumed)
    window = fleet.spans[-1][1] - fleet.spans[0][0] if fleet.spans else None
    return {
        "title": fleet.title,
        "at": fleet.at,
        "currency": prices.currency,
        "assumed_price": ASSUMED_PRICE if unpriced_models else None,
        "assumed_for": unpriced_models,
        "telemetry": _telemetry_kind(window),
        "window": window or None,
        "fleet": _priced(fleet.gpus, prices),
        "held": _priced(held, prices),
        "use_unknown": _priced(+unmeasured, prices),
        "mean_use": _mean_utilization(utilizations),
        "waiting_jobs": len(fleet.pending),
        "wasted": _total(wasted, prices),
        "wasted_by_history": _total(wasted_by_history, prices),
        "misdirected": _total(by_kind[FindingKind.INVERTED], prices),
        "kinds": [
            {"kind": kind, "title": title, **_total(by_kind[kind], prices)}
            for kind, title in TITLES.items()
        ],
        "findings": sorted(rows, key=lambda row: (-row["monthly_cost"], row["subject"])),
        "notes": fleet.notes,
    }


def _row(finding: Finding, prices: Prices) -> Report:
    return {
        "kind": finding.kind,
        "subject": finding.job_id,
        "team": finding.team,
        **_priced(finding.gpus, prices),
        "basis": finding.basis,
        "evidence": finding.evidence,
        "mend": finding.advice,
    }


def _total(findings: list[Finding], prices: Prices) -> Report:
    gpus = sum((finding.gpus for finding in findings), Counter[str]())
    return {**_priced(gpus, prices), "findings": len(findings)}


def _priced(gpus: Mapping[str, int], prices: Prices) -> Report:
    hourly = sum(amount / WHOLE * prices.of(model).amount for model, amount in gpus.items())
    return {
        "gpus": in_gpus(sum(gpus.values())),
        "monthly_cost": round(hourly * HOURS_IN_A_MONTH, 2),
        "price_assumed": any(prices.of(model).assumed for model in gpus),
    }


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
