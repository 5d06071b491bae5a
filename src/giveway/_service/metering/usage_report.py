"""A usage report totals the ledger over a period, in GPU-hours and in money."""

import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

import msgspec

from giveway._model.doubts import Doubt, DoubtKind, Figure
from giveway._policy.prices import ASSUMED_PRICE, Prices
from giveway._policy.schema import Policy
from giveway._service.reports import Report
from giveway._store.ledger import reading
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.reading import Account, Totals
from giveway._store.ledger.rows import EXTERNAL_TIER, RECORDED_UNTIL, SLURM_SOURCE
from giveway._store.ledger.tables import QUARTER, RESERVED_AMOUNTS

PRICES = "prices"
"""The key under which the ledger has the last server's prices and currency."""
SHADOW_PRICES = "prices in shadow mode"
"""A policy on trial must not change what a real scheduler's savings are worth."""

GROUPINGS = ("team", "user", "tier", "job")
SAVING_RULE = (
    "A reclaimed job is taken to have stayed idle for as long again, a day at most, "
    "and only until its owner started it anew."
)
_ABOUT_A_JOB = ("name", "source", "submitted_at")
_LONGEST_LAG = 3600
"""A server that runs is never this far behind Slurm's accounts."""
_WELL_MEASURED = 0.9
"""The hours used can be set beside those held if this fraction of them was measured."""

_Accounts = dict[Account, Totals]


def month_start(moment: float) -> float:
    """Return the start of the month that a moment is in, in UTC."""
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
    """Return the report, with one line for each value of the GROUPINGS that are named in `by`.

    The period is widened to whole quarters of an hour. Prices default to the server's last.
    """
    since, until = in_whole_quarters(since, until)
    if prices is None:
        stored = reading.get_value(ledger, PRICES) or reading.get_value(ledger, SHADOW_PRICES)
        prices = Prices(*stored) if stored else Prices.of_policy(Policy())

    by_account = reading.totals_by_account(ledger, since, until, now)
    accounts = reading.totals_by_job(ledger, since, until, now) if "job" in by else by_account
    reservations = reading.totals_by_reservation(ledger, since, until)
    until = max(since, min(until, now))
    doubts = list(_gaps_on_slurm(ledger, since, until))
    return report_of_accounts(accounts, by_account, reservations, since, until, by, prices, doubts)


def _gaps_on_slurm(ledger: Ledger, since: float, until: float) -> Iterator[Doubt]:
    """Slurm runs jobs whether or not a server follows it, so no record does not mean no hours."""
    for source, began in sorted(reading.beginnings(ledger).items()):
        if not source.startswith(SLURM_SOURCE):
            continue
        gaps = {"begins at": began} if began > since else {}
        recorded_until = reading.get_value(ledger, RECORDED_UNTIL + source)
        if recorded_until and recorded_until < until - _LONGEST_LAG:
            gaps["is whole only up to"] = recorded_until
        for what, moment in gaps.items():
            yield Doubt(
                DoubtKind.JOBS_MISSING,
                [Figure.HELD],
                f"The ledger of Slurm cluster {source.removeprefix(SLURM_SOURCE)} {what} "
                f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC. For the other hours, "
                "report from sacct's saved output, as docs/slurm/audit.md shows.",
            )


def in_whole_quarters(since: float, until: float) -> tuple[float, float]:
    """Widen a period to whole quarters of an hour."""
    return since // QUARTER * QUARTER, math.ceil(until / QUARTER) * QUARTER


def report_of_accounts(
    accounts: _Accounts,
    by_account: _Accounts,
    reservations: _Accounts,
    since: float,
    until: float,
    by: Sequence[str],
    prices: Prices,
    doubts: Sequence[Doubt] = (),
) -> Report:
    """Return a report whose lines are made from `accounts`, and its total from `by_account`."""
    accounts = accounts | reservations
    by_account = by_account | reservations
    keys = keys_of_lines(by)
    lines: list[Report] = [
        dict(zip(keys, values, strict=True)) | _report_line(group, prices)
        for values, group in _grouped(accounts, keys).items()
    ]
    lines.sort(key=lambda line: (-line["charge"], [line[key] for key in by]))
    models = {
        model for totals in by_account.values() for each in totals.hours.values() for model in each
    }
    assumed = sorted(model for model in models if prices.of(model).assumed)
    return {
        "since": since,
        "until": until,
        "doubts": msgspec.to_builtins([*doubts, *_doubts(lines)]),
        "currency": prices.currency,
        "assumed_price": ASSUMED_PRICE if assumed else None,
        "assumed_for": assumed,
        "lines": lines,
        "total": _report_line(by_account, prices),
        "outside_users": _outside_users(by_account),
        "reservations": _reservations(reservations, prices),
    }


def keys_of_lines(by: Sequence[str]) -> list[str]:
    """Return the keys that say what a line is about."""
    return [*by, *_ABOUT_A_JOB] if "job" in by else list(by)


def _grouped(accounts: _Accounts, keys: Sequence[str]) -> dict[tuple[object, ...], _Accounts]:
    groups: dict[tuple[object, ...], _Accounts] = {}
    # The runs that version 0.1.0 recorded have no name, though their job's later runs may.
    names = {_job_of(account): account.name for account in accounts if account.name}
    for account, totals in accounts.items():
        named = account._replace(name=names.get(_job_of(account)))
        groups.setdefault(tuple(getattr(named, key) for key in keys), {})[account] = totals
    return groups


def _job_of(account: Account) -> tuple[object, ...]:
    return account.source, account.job, account.submitted_at


def _reservations(accounts: _Accounts, prices: Prices) -> list[Report]:
    """Return a line for each reservation, team and GPU model."""
    lines = []
    for (name, team), group in sorted(_grouped(accounts, ["name", "team"]).items()):
        for model in sorted(
            {each for totals in group.values() for each in totals.hours["reserved"]}
        ):
            hours = {
                kind: sum(totals.hours[kind].get(model, 0) for totals in group.values())
                for kind in RESERVED_AMOUNTS
            }
            line = {
                "name": name,
                "team": team,
                "model": model,
                "reserved_hours": round(hours["reserved"], 6),
                "unused_reserved_hours": round(hours["unused"], 6),
                "lent_hours": round(hours["lent"], 6),
                "unused_reserved_cost": round(hours["unused"] * prices.of(model).amount, 4),
            }
            lines.append(line)
    return lines


def _outside_users(accounts: _Accounts) -> list[Report]:
    """Return who held GPUs that Giveway did not give out, with the most hours first."""
    users: list[Report] = [
        {"user": user, "outside_hours": hours}
        for (user,), group in _grouped(accounts, ["user"]).items()
        if (hours := _outside_hours(group))
    ]
    return sorted(users, key=lambda each: (-each["outside_hours"], each["user"]))


def _outside_hours(accounts: _Accounts) -> float:
    outside = (totals for account, totals in accounts.items() if account.tier == EXTERNAL_TIER)
    return round(sum(sum(totals.hours.get("held", {}).values()) for totals in outside), 6)


def is_partly_measured(line: Report) -> bool:
    """Return whether a line's hours used are only a lower bound."""
    return bool(0 < line["measured_hours"] < line["held_hours"] * _WELL_MEASURED)


def _doubts(lines: list[Report]) -> Iterator[Doubt]:
    total = {key: sum(line[key] for line in lines) for key in ("held_hours", "measured_hours")}
    if any(map(is_partly_measured, [total, *lines])):
        yield Doubt(
            DoubtKind.UNMEASURED,
            [Figure.USE],
            "Only some of the hours held were measured. So the hours used, and the cost of those "
            "unused, may be higher than shown.",
        )


def _report_line(accounts: _Accounts, prices: Prices) -> Report:
    group = accounts.values()

    def models_and_hours(kind: str) -> Iterable[tuple[str, float]]:
        for totals in group:
            yield from totals.hours.get(kind, {}).items()

    def hours(kind: str) -> float:
        return round(sum(amount for _, amount in models_and_hours(kind)), 6)

    def money(kind: str) -> float:
        costs = (amount * prices.of(model).amount for model, amount in models_and_hours(kind))
        return round(sum(costs), 4)

    def has_assumed_price(kind: str) -> bool:
        return any(prices.of(model).assumed for model, _ in models_and_hours(kind))

    is_borrowing_known = all(totals.is_borrowing_known for totals in group)
    is_redone_known = all(totals.is_redone_known for totals in group)
    waits = sum(totals.waits for totals in group)
    return {
        "held_hours": hours("held"),
        "measured_hours": hours("measured"),
        "used_hours": hours("used") if hours("measured") else None,
        "borrowed_hours": hours("borrowed") if is_borrowing_known else None,
        "redone_hours": hours("redone") if is_redone_known else None,
        "reclaimed_hours": hours("reclaimed"),
        "runs": sum(totals.runs for totals in group),
        "preemptions": sum(totals.preemptions for totals in group),
        "reclaims": sum(totals.reclaims for totals in group),
        "mean_wait": round(sum(totals.waited for totals in group) / waits, 3) if waits else None,
        "longest_wait": round(max(totals.longest_wait for totals in group), 3) if waits else None,
        "cost": money("held"),
        "unused_cost": round(money("measured") - money("used"), 4) if hours("measured") else None,
        "saving": money("reclaimed"),
        "price_assumed": any(map(has_assumed_price, ("held", "reclaimed", "unused"))),
        "outside_hours": _outside_hours(accounts),
        "deadlines_met": sum(totals.deadlines_met for totals in group),
        "deadlines_missed": sum(totals.deadlines_missed for totals in group),
        "reserved_hours": hours("reserved"),
        "unused_reserved_hours": hours("unused"),
        "lent_hours": hours("lent"),
        "unused_reserved_cost": money("unused"),
        "lent_cost": money("lent"),
        "charge": round(money("held") + money("unused"), 4),
    }
