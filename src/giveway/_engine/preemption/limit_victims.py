"""This module chooses victims for a job that a limit stops, wherever in the cluster they run."""

import numpy as np

from giveway._engine.preemption.scenario import PreemptionScenario
from giveway._model.reasons import AtLimit


def evict_until_within_limits(scenario: PreemptionScenario) -> bool:
    """Evict jobs until no limit or lending limit stops the preemptor. Say whether that worked."""
    shortfall = scenario.limits.shortfall()
    if not shortfall:
        return True
    bounds = scenario.candidates.bounds
    rows, columns = bounds.rows, bounds.columns
    per_gpu = bounds.costs.by_row / columns.gpus[rows].clip(1, shortfall)
    order = np.lexsort((-columns.serial[rows], per_gpu))
    if isinstance(scenario.limits.obstacle(), AtLimit):
        # Its own tree's jobs come first, since no others count against its limit.
        elsewhere = columns.root[rows[order]] != scenario.attempt.job.team.root.number
        order = order[np.argsort(elsewhere, kind="stable")]

    for row in rows[order].tolist():
        job = scenario.jobs_by_row[row]
        if job is None or not scenario.limits.could_be_helped_by(job):
            continue
        if job in scenario.victims or not scenario.may_evict(job):
            continue
        before = scenario.checkpoint()
        scenario.evict(job)
        remaining = scenario.limits.shortfall()
        if not remaining:
            return True
        if remaining < shortfall:
            shortfall = remaining
        else:
            scenario.rollback(before)  # It does not count against the limit that is in the way.
    return False
