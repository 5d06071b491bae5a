"""This module holds a plain twin of the engine, which takes none of its shortcuts.

The engine is quick because it prunes its search by an index, caches sums, and tries a waiting job
only when something may have changed for it. None of that may change a decision. `TwinCheck` gives
every event to both, and fails at the first difference.
"""

import contextlib

from giveway._engine import Engine
from giveway._engine.admission.attempts import attempts_if_any, with_its_wait
from giveway._engine.cluster.free_index import FreeIndex
from giveway._engine.preemption import bounds, candidates
from giveway._engine.preemption.search import find_victims
from giveway._engine.rules.equals import _MOST_TURNS, Equals
from giveway._engine.rules.reservations import held_back_for
from giveway._model.reasons import (
    AtLimit,
    AtUserLimit,
    NominationFailed,
    NotYetWorthIt,
    WithinMinRuntime,
)
from giveway._model.resources import CPUS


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
    for team in quotas.usage:
        quotas.fair_share.forget_weights(team)
        quotas.fair_share.forget_uses(team)
    for job in state.planned:
        quotas.candidates.forget_rows(job)
    state.cluster.known_not_to_fit.clear()
    state.flavors.forget()
    state.calendar.cache.clear()


def _every_node(_, cluster, *__):
    return iter(
        sorted((0, node.gpus_free_as_planned, node.serial) for node in cluster.nodes.values())
    )


class PlainTwin(Engine):
    """A PlainTwin evaluates every node in full, and tries every waiting job after every event."""

    def handle(self, now, batch=()):
        forget_caches(self)
        with replaced(bounds.Bounds, "cheapest_nodes", _every_node):
            decisions = super().handle(now, batch)
            # The cycle has ended, so a job that could go now is one that it failed to wake.
            with (
                replaced(FreeIndex, "might_fit", lambda *_: True),
                replaced(bounds, "_outranked", lambda every, _: every.rank >= 0),
            ):
                for job_class in self._state.queue.classes():
                    self._try(job_class)
        return decisions

    def _try(self, job_class):
        state = self._state
        refusal = job_class.refusal
        missed = f"a missed wake-up: {job_class.head.id} waits for {refusal.reason}, but"
        attempts = attempts_if_any(state, job_class.head)
        if not attempts:
            return
        assert attempts[0].rank >= job_class.rank, f"{missed} ranks better"
        assert not self._cycle._planner.plan_on_free_gpus(attempts), f"{missed} fits free GPUs"
        is_cpu_limit = isinstance(refusal.reason, AtLimit) and refusal.reason.resource == CPUS
        # What a job that mixes models takes of each is known only once it has a place.
        is_mixed = len(attempts[0].flavor.models) > 1
        if not is_mixed and (is_cpu_limit or isinstance(refusal.reason, AtUserLimit)):
            limits = (state.limits_for(each.job, each.flavor.usage) for each in attempts)
            assert any(each.obstacle() for each in limits), f"{missed} its limit has room"

        if job_class.head.is_replica or isinstance(refusal.reason, NominationFailed):
            return
        unheld = [each for each in attempts if not held_back_for(state, each)]
        on_booked_gpus = unheld and self._cycle._planner._plan_on_booked_gpus(unheld)
        assert not on_booked_gpus, f"{missed} has a right to booked GPUs"
        is_backing_off = state.now < job_class.backoff_until
        has_a_plan = isinstance(refusal.reason, NotYetWorthIt | WithinMinRuntime)
        if has_a_plan:
            is_known = refusal.try_again_at is not None and refusal.reason.until is not None
            assert not is_known or refusal.try_again_at <= refusal.reason.until, f"{missed} is late"
        if (is_backing_off or has_a_plan) and not refusal.short_of_gpus:
            return
        # An arrival gives a job its turns back, but wakes nobody by itself.
        had_no_turns = job_class.head.turns[1] >= _MOST_TURNS
        for attempt in attempts:
            with_equals = not (is_backing_off or has_a_plan or had_no_turns)
            if not held_back_for(state, attempt):
                assert not self._any_victims(attempt, with_equals), f"{missed} has victims"

    def _any_victims(self, attempt, with_equals):
        state = self._state
        attempt = with_its_wait(state, attempt)
        equals = Equals(state, attempt) if with_equals else None
        every_job = candidates.candidates_up_to(state, attempt, 0, equals)
        return any(find_victims(state, attempt, each).plan for each in every_job)


class TwinCheck:
    """A TwinCheck stands in a story's `Cluster` where the auditor would."""

    def __init__(self, engine):
        self.engine = engine
        self.twin = PlainTwin(engine.policy)

    def handle(self, now, batch):
        return self._on_both(lambda engine: engine.handle(now, batch))

    def set_policy(self, now, policy):
        return self._on_both(lambda engine: engine.set_policy(now, policy))

    def set_drains(self, drains):
        self.engine.set_drains(drains)
        self.twin.set_drains(drains)

    def _on_both(self, call):
        made = call(self.engine)
        plainly_made = call(self.twin)
        assert made == plainly_made, f"a shortcut changed a decision: {made}, not {plainly_made}"
        assert self.engine.jobs() == self.twin.jobs(), "a shortcut changed a nomination"
        return made
