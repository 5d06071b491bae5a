"""What the ledger comes to for a period, in GPU-hours and in money."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from giveway._policy.prices import ASSUMED_PRICE, Prices
from giveway._policy.schema import Policy
from giveway._service.reports import Report
from giveway._store.ledger import reading
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.reading import Sums
from giveway._store.ledger.tables import QUARTER

PRICES = "prices"
GROUPINGS = ("team", "user", "tier")
SAVING_RULE = (
    "A reclaimed job is taken to have stayed idle for as long again, a day at most, "
    "and only until its owner started it anew."
)


def month_start(moment: float) -> float:
    """When its month began, in UTC."""
    day = datetime.fromtimestamp(moment, UTC)
    return datetime(day.year, day.month, 1, tzinfo=UTC).timestamp()


def usage_report(
    ledger: Ledger,
    since: float,
    until: float,
    now: float,
    by: Sequence[str],
    prices: Prices | None = None,
) -> Report:
    """The period is widened to whole quarters of an hour. Prices default to the server's last."""
    since, until = since // QUARTER * QUARTER, math.ceil(until / QUARTER) * QUARTER
    if prices is None:
        stored = reading.fact(ledger, PRICES)
        prices = Prices(*stored) if stored else Prices.of_policy(Policy())
    found = reading.sums(ledger, since, until, now)
    groups: dict[tuple[str, ...], list[Sums]] = {}
    for owner, sums in found.items():
        groups.setdefault(tuple(owner[GROUPINGS.index(key)] for key in by), []).append(sums)
    lines = [dict(zip(by, key, strict=True)) | _line(each, prices) for key, each in groups.items()]
    models = {model for sums in found.values() for hours in sums.hours.values() for model in hours}
    assumed = sorted(model for model in models if prices.of(model).assumed)
    return {
        "since": since,
        "until": max(since, min(until, now)),
        "currency": prices.currency,
        "assumed_price": ASSUMED_PRICE if assumed else None,
        "assumed_for": assumed,
        "lines": sorted(lines, key=lambda line: (-line["cost"], [line[key] for key in by])),
        "total": _line(list(found.values()), prices),
    }


def _line(many: list[Sums], prices: Prices) -> Report:
    def each(name: str) -> Iterable[tuple[str, float]]:
        return (pair for sums in many for pair in sums.hours.get(name, {}).items())

    def hours(name: str) -> float:
        return round(sum(amount for _, amount in each(name)), 6)

    def money(name: str) -> float:
        return round(sum(amount * prices.of(model).amount for model, amount in each(name)), 4)

    waits = sum(sums.waits for sums in many)
    return {
        "held_hours": hours("held"),
        "measured_hours": hours("measured"),
        "used_hours": hours("used") if hours("measured") else None,
        "borrowed_hours": hours("borrowed"),
        "redone_hours": hours("redone"),
        "reclaimed_hours": hours("reclaimed"),
        "runs": sum(sums.runs for sums in many),
        "preemptions": sum(sums.preemptions for sums in many),
        "reclaims": sum(sums.reclaims for sums in many),
        "mean_wait": round(sum(sums.waited for sums in many) / waits, 3) if waits else None,
        "longest_wait": round(max(sums.longest_wait for sums in many), 3) if waits else None,
        "cost": money("held"),
        "unused_cost": round(money("measured") - money("used"), 4) if hours("measured") else None,
        "saving": money("reclaimed"),
        "price_assumed": any(
            prices.of(m).assumed for n in ("held", "reclaimed") for m, _ in each(n)
        ),
    }
