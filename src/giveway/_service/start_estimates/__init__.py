"""This package estimates when waiting jobs will start, and whether deadlines look safe.

`forecast` runs a second engine forward, which is exact but reaches only the first jobs in line.
`rough_queue` reaches every job, by the far simpler models of `rough` and `rough_calendar`. Both
need time limits. `like_jobs` needs none, and goes by the ledger. `estimator` chooses among them.
`deadlines` judges a deadline by the result, and `verdicts` does that within a bounded time.
`deadline_watch` keeps the engine told of them.
"""

from giveway._service.start_estimates.deadline_watch import tell_engine, watch_deadlines
from giveway._service.start_estimates.estimator import (
    StartEstimates,
    estimate_starts,
    forecast_fleet,
    start_estimate_report,
)
from giveway._service.start_estimates.verdicts import deadline_verdicts

__all__ = [
    "StartEstimates",
    "deadline_verdicts",
    "estimate_starts",
    "forecast_fleet",
    "start_estimate_report",
    "tell_engine",
    "watch_deadlines",
]
