"""This module builds costs.json, which has this month's costs for the overview."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from giveway._policy.prices import Prices
from giveway._service.metering.usage_report import SAVING_RULE, month_start, report_of_accounts
from giveway._service.monitoring import Monitoring
from giveway._service.reports import Report
from giveway._store.ledger import reading
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.reading import Account, Totals
from giveway._store.ledger.tables import DAY

_Accounts = dict[Account, Totals]
_FIGURES = (
    "held_hours",
    "measured_hours",
    "used_hours",
    "redone_hours",
    "reserved_hours",
    "cost",
    "unused_reserved_cost",
    "saving",
)


class MonthCosts:
    """This reads the month a day at a time, and keeps the days that are over.

    A large fleet's month takes seconds to read, and the ledger's thread has other work. Since a
    record can come late, each answer also reads one of the kept days again, in turn.
    """

    def __init__(self, monitoring: Monitoring) -> None:
        self._monitoring = monitoring
        self._kept: dict[int, _Accounts] = {}
        """By each day's start. The one that was read longest ago comes first."""

    async def report(self) -> Report:
        writer = self._monitoring.ledger_writer
        writer.require_open()
        now = self._monitoring.clock.now()
        days = range(int(month_start(now)), int(now) + 1, DAY)
        self._kept = dict([each for each in self._kept.items() if each[0] in days][1:])
        found = []
        for day in days:
            accounts = self._kept.get(day)
            if accounts is None:
                query = partial(reading.totals_by_account, since=day, until=day + DAY, now=now)
                accounts = await writer.ask(query)
            if day not in days[-2:]:
                self._kept[day] = accounts
            found.append(accounts)
        prices = Prices.of_policy(self._monitoring.engine.policy)
        return await writer.ask(lambda ledger: _report(ledger, found, days, prices))


def _report(ledger: Ledger, each_day: Iterable[_Accounts], days: range, prices: Prices) -> Report:
    month: _Accounts = defaultdict(Totals)
    for accounts in each_day:
        for account, totals in accounts.items():
            for kind, hours_by_model in totals.hours.items():
                for model, hours in hours_by_model.items():
                    month[account].hours[kind][model] += hours
    span = days.start, days[-1] + DAY
    reservations = reading.totals_by_reservation(ledger, *span)
    report = report_of_accounts(month, month, reservations, *span, ["team"], prices)
    return {
        "currency": report["currency"],
        "assumed_price": report["assumed_price"],
        "lines": [{key: line[key] for key in ("team", *_FIGURES)} for line in report["lines"]],
        "total": {key: report["total"][key] for key in _FIGURES},
        "saving_rule": SAVING_RULE,
    }
