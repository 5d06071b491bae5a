"""This module builds history.json. No page reads it, but version 0.1.0 offered it."""

from functools import partial

from giveway._policy.prices import Prices
from giveway._service.metering.usage_report import SAVING_RULE, month_start, usage_report
from giveway._service.monitoring import Monitoring
from giveway._service.reports import Report
from giveway._store.ledger import reading
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.tables import QUARTER

_WEEK = 7 * 86400
_NOTICES_SHOWN = 30


async def read_history(monitoring: Monitoring) -> Report:
    writer = monitoring.ledger_writer
    writer.require_open()
    prices = Prices.of_policy(monitoring.engine.policy)
    now = monitoring.clock.now()
    return await writer.ask(partial(_history, now, writer.all_written_at, prices))


def _history(now: float, written_at: float, prices: Prices, ledger: Ledger) -> Report:
    """Return the last week's usage and notices, and this month's costs.

    Each point of `series` is a time, and the mean GPUs held, measured and used.
    """
    points = []
    for at, *seconds in reading.seconds_by_quarter(ledger, now - _WEEK):
        length = min(max(written_at - at, 1), QUARTER)  # The latest quarter is not complete.
        points.append([at, *(round(amount / length, 3) for amount in seconds)])
    notices = reading.latest_notices(ledger, now - _WEEK, _NOTICES_SHOWN)
    return {
        "series": points,
        "step": QUARTER,
        "notices": [
            {"at": row.at, "job": row.job, "team": row.team, "reason": row.reason}
            for row in notices
        ],
        "month": usage_report(ledger, month_start(now), now, now, ["team"], prices),
        "saving_rule": SAVING_RULE,
    }
