"""This module follows the engine's bookings through a replay, and adds up what they cost."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from giveway._drivers.replay.sim_job import SimJob
from giveway._engine import Engine, JobView
from giveway._model import reasons
from giveway._model.calendar import BookingView, Period
from giveway._model.resources import WHOLE, Binding, Node

_NOT_FOR_THE_CALENDAR = (
    *reasons.HELD_BY_POLICY,
    reasons.NotLent,
    reasons.ReservedForAnother,
    reasons.ShortOfCpuOrMemory,
    reasons.NoDomainFree,
)
"""A job that waits for one of these would not start on free GPUs, even if they were not booked."""


@dataclass(slots=True)
class PeriodOutcome:
    """This is how one period of a reservation went. Amounts are in GPUs and GPU-seconds."""

    period: Period
    gpus: float
    missing: float
    in_the_way: list[str]
    """The jobs of other teams that were still on its GPUs when it began."""
    unused: float = 0
    """What its team left unused."""
    closed: float = 0
    """What it took out of service, as maintenance."""


class CalendarWatch:
    """A CalendarWatch is told of each run's start and end, and looks at the engine after each step.

    What it sees holds until the next step, so it adds each amount up when the next step comes.
    """

    periods: list[PeriodOutcome]
    """Those that have begun, in order."""
    idle: float
    """The GPU-seconds for which booked GPUs were free, while waiting jobs were kept from them."""

    def __init__(self, engine: Engine, nodes: Iterable[Node]) -> None:
        self.periods = []
        self.idle = 0.0
        self._engine = engine
        self._nodes = {node.name: node for node in nodes}
        self._running: dict[str, dict[SimJob, list[Binding]]] = defaultdict(dict)
        """By node."""
        self._outcomes: dict[Period, PeriodOutcome] = {}

        self._bookings_change_at = -math.inf
        self._is_settled = False
        """Whether the bookings stay as they are until then, whatever jobs do."""
        self._booked: dict[str, set[int]] = {}
        """The booked devices by node, apart from those under maintenance now."""
        self._free: dict[str, int] | None = None
        """The thousandths of a GPU that are free among them. None when that has changed."""

        self._seen_at = 0.0
        self._gpus_idle = 0.0
        self._gpus_unused: list[tuple[PeriodOutcome, float]] = []
        self._gpus_closed: list[tuple[PeriodOutcome, float]] = []

    def run_started(self, sim: SimJob) -> None:
        for binding in sim.runs[-1].placement:
            self._running[binding.node].setdefault(sim, []).append(binding)
            if binding.node in self._booked:
                self._free = None

    def run_ended(self, sim: SimJob) -> None:
        for binding in sim.runs[-1].placement:
            self._running[binding.node].pop(sim, None)
            if binding.node in self._booked:
                self._free = None

    def look(self, now: float, *, jobs_wait: bool) -> None:
        self._add_up(now)
        is_needed = jobs_wait or self._gpus_unused
        if now >= self._bookings_change_at or (is_needed and not self._is_settled):
            self._read_bookings(now)
        self._gpus_idle = self._count_idle() if jobs_wait else 0

    def close(self, jobs_end: float, until: float) -> None:
        """Keep the periods that began before the jobs' end, and count each whole, up to `until`."""
        lasting = (each.period.ends_at or jobs_end for each in self.periods)
        end = min(until, max([jobs_end, *lasting]))
        self._add_up(max(self._seen_at, end))
        self.periods = [each for each in self.periods if each.period.starts_at < jobs_end]

    def _add_up(self, now: float) -> None:
        def seconds_of(period: Period) -> float:
            return max(0, min(now, period.ends_at or now) - self._seen_at)

        self.idle += self._gpus_idle * (now - self._seen_at)
        for outcome, gpus in self._gpus_unused:
            outcome.unused += gpus * seconds_of(outcome.period)
        for outcome, gpus in self._gpus_closed:
            outcome.closed += gpus * seconds_of(outcome.period)
        self._seen_at = now

    def _read_bookings(self, now: float) -> None:
        bookings = self._engine.bookings()
        booked: dict[str, set[int]] = defaultdict(set)
        closed: set[tuple[str, int]] = set()
        self._gpus_unused = []
        self._gpus_closed = []
        for booking in bookings:
            for node, numbers in booking.devices.items():
                booked[node].update(numbers)
            if not booking.period.has_begun(now):
                continue
            outcome = self._outcomes.get(booking.period) or self._begin(booking)
            if booking.period.team:
                self._gpus_unused.append((outcome, sum(booking.unused.values()) / WHOLE))
            else:
                # A device that is in two windows at once is counted for the first.
                own = {(node, n) for node, numbers in booking.devices.items() for n in numbers}
                self._gpus_closed.append((outcome, len(own - closed)))
                closed |= own
        for node, number in closed:
            booked[node].discard(number)
        if booked != self._booked:
            self._booked = dict(booked)
            self._free = None

        periods = [booking.period for booking in bookings]
        moments = (at for each in periods for at in (each.starts_at, each.ends_at) if at)
        self._bookings_change_at = min((at for at in moments if at > now), default=math.inf)
        entries = self._engine.policy.reservations
        self._is_settled = not (self._gpus_unused or any(entries[p.name].gpus for p in periods))

    def _begin(self, booking: BookingView) -> PeriodOutcome:
        period = booking.period
        policy = self._engine.policy
        entry = policy.reservations[period.name]
        takes_whole_nodes = not (entry.gpus or entry.cards)
        in_the_way = {
            sim.job.id: None
            for node, numbers in booking.devices.items()
            for sim, bindings in self._running[node].items()
            if sim.runs[-1].start < period.starts_at
            and period.team not in policy.ancestors(sim.job.team)
            and (takes_whole_nodes or any(set(numbers) & set(each.devices) for each in bindings))
        }
        gpus = sum(booking.gpus.values()) / WHOLE
        outcome = PeriodOutcome(period, gpus, booking.missing / WHOLE, list(in_the_way))
        self._outcomes[period] = outcome
        self.periods.append(outcome)
        return outcome

    def _count_idle(self) -> float:
        """Return the free booked GPUs, up to what the jobs that are kept from them ask for."""
        if self._free is None:
            self._free = {node: gpus for node in self._booked if (gpus := self._free_on(node))}
        if not (free := self._free):
            return 0
        waiting = self._engine.waiting()
        wanted = sum(view.gpus * count for view, count in waiting if self._is_kept(view, free))
        return min(wanted, sum(free.values())) / WHOLE

    def _free_on(self, node: str) -> int:
        booked = self._booked[node]
        held = sum(
            binding.task.share * len(booked.intersection(binding.devices))
            for bindings in self._running[node].values()
            for binding in bindings
        )
        return len(booked) * WHOLE - held

    def _is_kept(self, view: JobView, free: Mapping[str, int]) -> bool:
        """Say whether the calendar keeps a waiting job from GPUs.

        One that waits to preempt elsewhere gives that as its reason, so its size is tested too.
        """
        if isinstance(view.reason, reasons.Booked):
            return True
        request = view.job.request
        if isinstance(view.reason, _NOT_FOR_THE_CALENDAR) or view.gpus > sum(free.values()):
            return False
        left = {
            node: gpus
            for node, gpus in free.items()
            if not request.models or self._nodes[node].devices[0].model in request.models
        }
        for gpus in sorted((task.gpus for task in request.tasks), reverse=True):
            node = max(left, key=left.__getitem__, default=None)
            if node is None or left[node] < gpus:
                return False
            left[node] = 0 if request.one_per_node else left[node] - gpus
        return True
