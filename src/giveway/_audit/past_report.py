"""This module prices the findings about a past period. None of its sums is a rate."""

from collections import defaultdict

from giveway._audit.findings.slurm.past import HEADINGS, Hours, PastAudit, PastFinding, PastKind
from giveway._audit.fleet import Past
from giveway._policy.prices import Prices
from giveway._policy.schema import IdleRules
from giveway._service.reports import Report


def past_report(past: Past, rules: IdleRules, prices: Prices) -> Report:
    """Its keys are public. It has no total, since some of its sums are floors and some ceilings."""
    audit = PastAudit(past.runs, rules)
    findings = list(audit.findings())
    measured = audit.measured()
    kinds = []
    for kind, (title, bound) in HEADINGS.items():
        of_kind = [finding for finding in findings if finding.kind is kind]
        is_known = bound and (kind is not PastKind.WAS_IDLE or any(measured.values()))
        total = _sum_of(_together(of_kind) if is_known else None, prices)
        runs = sum(finding.runs for finding in of_kind)
        kinds.append({"kind": kind, "title": title, "bound": bound, "runs": runs, **total})
    rows = [_row(finding, prices) for finding in findings]
    return {
        "since": past.since,
        "until": past.until,
        "runs": len(past.runs),
        "held": _sum_of(audit.held(), prices),
        "measured": _sum_of(measured, prices),
        "kinds": kinds,
        "findings": sorted(rows, key=lambda row: (-(row["cost"] or 0), -row["runs"])),
    }


def _together(findings: list[PastFinding]) -> Hours:
    hours: Hours = defaultdict(float)
    for finding in findings:
        for model, amount in (finding.hours or {}).items():
            hours[model] += amount
    return hours


def _sum_of(hours: Hours | None, prices: Prices) -> Report:
    if hours is None:
        return {"gpu_hours": None, "cost": None, "price_assumed": False}
    return {
        "gpu_hours": round(sum(hours.values()), 6),
        "cost": round(sum(amount * prices.of(model).amount for model, amount in hours.items()), 2),
        "price_assumed": any(prices.of(model).assumed for model in hours),
    }


def _row(finding: PastFinding, prices: Prices) -> Report:
    return {
        "kind": finding.kind,
        "subject": finding.user or "an unknown user",
        "team": finding.team,
        "runs": finding.runs,
        **_sum_of(finding.hours, prices),
        "evidence": finding.evidence,
        "mend": finding.advice,
    }
