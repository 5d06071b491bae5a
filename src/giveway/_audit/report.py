"""An audit's findings and sums, as the JSON from which the table and the page are made."""

from collections import Counter
from collections.abc import Mapping

from giveway._audit.findings import TITLES, Basis, Finding, Kind, Uncounted
from giveway._audit.fleet import Fleet
from giveway._audit.held import waste_in_held
from giveway._audit.use import use_of
from giveway._audit.waiting import Queue
from giveway._model.resources import WHOLE
from giveway._policy.prices import ASSUMED_PRICE, HOURS_IN_A_MONTH, Prices
from giveway._policy.schema import IdleRules
from giveway._service.reports import Report, in_gpus


def audit(fleet: Fleet, rules: IdleRules, prices: Prices) -> Report:
    uses = {holder: use_of(holder, fleet.spans, rules.below) for holder in fleet.holders}
    uncounted = Uncounted(fleet.holders)
    found = [*waste_in_held(fleet, uses, rules, uncounted)]
    found += Queue(fleet, uncounted).findings()

    def priced(gpus: Mapping[str, int]) -> Report:
        hourly = sum(amount / WHOLE * prices.of(model).amount for model, amount in gpus.items())
        return {
            "gpus": in_gpus(sum(gpus.values())),
            "monthly_cost": round(hourly * HOURS_IN_A_MONTH, 2),
            "price_assumed": any(prices.of(model).assumed for model in gpus),
        }

    def total(findings: list[Finding]) -> Report:
        return priced(sum((finding.gpus for finding in findings), Counter())) | {
            "findings": len(findings)
        }

    held, unknown = Counter[str](), Counter[str]()
    for holder, use in uses.items():
        for seat in holder.seats:
            held[seat.model] += seat.gpus
            unknown[seat.model] += seat.gpus * (use is None)
    means = [
        (holder.gpus, use.mean) for holder, use in uses.items() if use and use.mean is not None
    ]
    wasted = [finding for finding in found if finding.kind is not Kind.INVERTED]
    lines = [
        {"kind": f.kind, "subject": f.subject, "team": f.team, **priced(f.gpus)}
        | {"basis": f.basis, "evidence": f.evidence, "mend": f.mend}
        for f in found
    ]
    assumed = sorted(model for model in fleet.gpus | held if prices.of(model).assumed)
    history = fleet.spans[-1][1] - fleet.spans[0][0] if fleet.spans else 0
    return {
        "title": fleet.title,
        "at": fleet.at,
        "currency": prices.currency,
        "assumed_price": ASSUMED_PRICE if assumed else None,
        "assumed_for": assumed,
        "telemetry": "history" if history else "snapshot" if fleet.spans else "none",
        "window": history or None,
        "fleet": priced(fleet.gpus),
        "held": priced(held),
        "use_unknown": priced(+unknown),
        "mean_use": round(sum(g * mean for g, mean in means) / sum(g for g, _ in means), 1)
        if means
        else None,
        "waiting_jobs": len(fleet.waiters),
        "wasted": total(wasted),
        "wasted_by_history": total([each for each in wasted if each.basis is Basis.HISTORY]),
        "misdirected": total([each for each in found if each.kind is Kind.INVERTED]),
        "kinds": [
            {"kind": kind, "title": title, **total([f for f in found if f.kind is kind])}
            for kind, title in TITLES.items()
        ],
        "findings": sorted(lines, key=lambda line: (-line["monthly_cost"], line["subject"])),
        "notes": fleet.notes,
    }
