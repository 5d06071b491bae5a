"""A plain twin of the engine, which takes none of its shortcuts.

The engine is quick because it prunes its search by lower bounds, remembers sums, and tries a
waiting job only when something may have changed for it. None of that may change a decision.
`TwinCheck` gives every event to both, and fails at the first difference.
"""

import contextlib
import math

from giveway._engine import market, overtaking, pacing, victims
from giveway._engine.cluster import Cluster
from giveway._engine.engine import Engine
from giveway._engine.planner import Plan
from giveway._model.reasons import NotYetWorthIt, Reason, WithinMinRuntime


@contextlib.contextmanager
def replaced(owner, name, value):
    """As mock.patch.object, which is too slow to enter at every step."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def forget_sums(engine):
    """So that a sum which the engine remembers for too long shows as another decision."""
    state = engine.state
    for team in state.teams.by_name.values():
        team.changes += 1
        team.weights.clear()
    for line in state.queue.lines.values():
        line.reorder()
    for entry in state.placed:
        entry.exposure = None
    state.teams.borrowers.clear()
    state.cluster.no_room_for.clear()
    state.offers.forget()


def _lowest_bound(host, *_):
    return 1, 0, -math.inf, host.serial, host


class PlainTwin(Engine):
    """An engine that prices every node in full, and tries every waiting job after every event."""

    def handle(self, now, batch=()):
        forget_sums(self)
        with (
            replaced(market, "Floors", lambda *_: None),
            replaced(victims, "at_best", _lowest_bound),
            replaced(Cluster, "might_fit", lambda *_: True),
        ):
            decisions = super().handle(now, batch)
            self._try_every_waiting_job()
        return decisions

    def _try_every_waiting_job(self):
        """The cycle has ended, so a job that could go now is one that it failed to wake."""
        state, planner = self.state, self._cycle.planner
        # A known gap: a preemptor cannot lose its place in the cycle that gave notice for it, and
        # the end of that cycle wakes nobody.
        state.just_evicted_for.update(e for e in state.claims if e.evicted_others or e.standby)
        for bucket in state.queue.buckets():
            if _waits_for_a_moment(bucket.reason, state.now):
                continue
            overtaking.update_overdue(state, bucket.line)
            bids = planner.bids(bucket.head)
            if isinstance(bids, Reason):
                continue
            found = planner.on_free_gpus(bids) or planner.by_displacing(bids)
            assert not isinstance(found, Plan), (
                f"a missed wake-up: {bucket.head.job.id} could go, and waits for {bucket.reason}"
            )


def _waits_for_a_moment(reason, now):
    """A known gap: such a job is not woken if time alone makes other victims the cheapest."""
    return isinstance(reason, NotYetWorthIt | WithinMinRuntime) and now < (reason.until or math.inf)


class TwinCheck:
    """It stands in a story's `Cluster` where the auditor would."""

    def __init__(self, engine):
        self.engine = engine
        self.twin = PlainTwin(engine.policy)

    def handle(self, now, batch):
        return self._on_both(lambda engine: engine.handle(now, batch))

    def set_policy(self, now, policy):
        return self._on_both(lambda engine: engine.set_policy(now, policy))

    def _on_both(self, call):
        # Backing off is meant to delay a job, and depends on the steps that a search took.
        with replaced(pacing, "_CHEAP_EFFORT", math.inf):
            made, plainly_made = call(self.engine), call(self.twin)
        assert made == plainly_made, f"a shortcut changed a decision: {made}, not {plainly_made}"
        assert self.engine.jobs() == self.twin.jobs(), "a shortcut changed a nomination"
        return made
