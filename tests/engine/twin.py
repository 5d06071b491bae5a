"""This module holds a plain twin of the engine, which takes none of its shortcuts.

The engine is quick because it prunes its search by lower bounds, caches sums, and tries a waiting
job only when something may have changed for it. None of that may change a decision. `TwinCheck`
gives every event to both, and fails at the first difference.
"""

import contextlib
import math

from giveway._engine import Engine
from giveway._engine.admission.attempts import attempts_if_any
from giveway._engine.admission.planner import Plan
from giveway._engine.base.effort_limits import EffortLimits
from giveway._engine.cluster.free_index import FreeIndex
from giveway._engine.preemption import node_candidates
from giveway._engine.rules.preemption_policy import PreemptionPolicy
from giveway._model.reasons import NotYetWorthIt, WithinMinRuntime

# Backing off is meant to delay a job, and depends on the steps that a search took.
NO_BACKOFF = EffortLimits(cheap_search=math.inf)


@contextlib.contextmanager
def replaced(owner, name, value):
    """Do as mock.patch.object does, which is too slow to enter at every step."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def forget_caches(engine):
    """Drop all that is cached, so that what the engine keeps for too long shows as a difference."""
    state = engine._state
    quotas = state.quotas
    for team, usage in quotas.usage.items():
        usage.tree_version += 1
        quotas.fair_share.forget_weights(team)
        quotas.fair_share.forget_uses(team)
    quotas.candidates.cost_coefficients.clear()
    quotas.candidates.forget_borrowers()
    for team_queue in state.queue.team_queues.values():
        team_queue.forget_order()
    state.cluster.known_not_to_fit.clear()
    state.flavors.forget()


def _lowest_bound(node, *_):
    return 1, 0, -math.inf, node.serial, node


class PlainTwin(Engine):
    """A PlainTwin evaluates every node in full, and tries every waiting job after every event."""

    def __init__(self, policy):
        no_bounds = PreemptionPolicy(has_lower_bounds=False)
        super().__init__(policy, preemption_policy=no_bounds, limits=NO_BACKOFF)

    def handle(self, now, batch=()):
        forget_caches(self)
        with (
            replaced(node_candidates, "bound_for_node", _lowest_bound),
            replaced(FreeIndex, "might_fit", lambda *_: True),
        ):
            decisions = super().handle(now, batch)
            self._try_every_waiting_job()
        return decisions

    def _try_every_waiting_job(self):
        """The cycle has ended, so a job that could go now is one that it failed to wake."""
        state = self._state
        planner = self._cycle._planner
        # A known gap: a preemptor cannot lose its place in the cycle that gave notice for it, and
        # the end of that cycle wakes nobody.
        firm = (each.job for each in state.all_reservations() if each.is_firm)
        state.pinned.update(job for job in firm if job.evicted_others or job.is_internal)
        for job_class in state.queue.classes():
            if _waits_for_a_moment(job_class.reason, state.now):
                continue
            job_class.team_queue.update_starving(state.now)
            attempts = attempts_if_any(state, job_class.head)
            if not attempts:
                continue
            found = planner.plan_on_free_gpus(attempts) or planner.plan_preemption(attempts)
            assert not isinstance(found, Plan), (
                f"a missed wake-up: {job_class.head.id} could go, and waits for {job_class.reason}"
            )


def _waits_for_a_moment(reason, now):
    """A known gap: such a job is not woken if time alone makes other victims the cheapest."""
    return isinstance(reason, NotYetWorthIt | WithinMinRuntime) and now < (reason.until or math.inf)


class TwinCheck:
    """A TwinCheck stands in a story's `Cluster` where the auditor would."""

    def __init__(self, engine):
        self.engine = engine
        self.twin = PlainTwin(engine.policy)

    def handle(self, now, batch):
        return self._on_both(lambda engine: engine.handle(now, batch))

    def set_policy(self, now, policy):
        return self._on_both(lambda engine: engine.set_policy(now, policy))

    def _on_both(self, call):
        made = call(self.engine)
        plainly_made = call(self.twin)
        assert made == plainly_made, f"a shortcut changed a decision: {made}, not {plainly_made}"
        assert self.engine.jobs() == self.twin.jobs(), "a shortcut changed a nomination"
        return made
