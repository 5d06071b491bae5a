"""This package estimates when waiting jobs will start, if no job arrives and none ends early.

`forecast` runs a second engine forward, which is exact but reaches only the first jobs in line.
`rough` reaches every job, by a far simpler model. `estimator` chooses between them.
"""

from giveway._service.start_estimates.estimator import estimate_starts, start_estimate_report

__all__ = ["estimate_starts", "start_estimate_report"]
