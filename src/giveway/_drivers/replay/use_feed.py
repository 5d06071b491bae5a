"""This module tells the engine how busy each job's GPUs are, as a live driver's telemetry does.

A live driver sends every sample. A replay knows the stretches ahead, so it sends them whole, and
only at the moments when the engine says that a measurement could lead to something.
"""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from giveway._drivers.replay.sim_job import SimJob
from giveway._engine import Engine, Timers, earliest
from giveway._model.events import Measured
from giveway._model.use import Stretch, excerpt

_SAMPLE = 1.0
"""How long after a change in use the first measurement of it comes."""
_INSTANT = 0.001
_POLL_INTERVAL = 60.0
"""Idle jobs that are kept until their GPUs are wanted are measured at most this often."""
_BRIEF_GAP = 300.0
"""Telemetry trails a job's end, so an unmeasured time this short is no sign of more work."""


class Lull(NamedTuple):
    """A Lull is the idle time in which a job got notice. Its times are on the replay's clock."""

    since: float
    until: float | None
    """When the job would have had work again, or None if it was idle to its end."""


@dataclass(slots=True)
class _MeasuredRun:
    """This is a run that is going on, with its use on the replay's clock."""

    begins: float
    """When its work begins, which is after any restart."""
    ends: float
    stretches: list[Stretch]
    quiet: list[Stretch]
    """Those of the stretches that are under the policy's `idle.below`."""
    sent_until: float
    lull: Lull | None = None
    """This is set while it is under notice for being idle."""


class UseFeed:
    """A UseFeed sends one replay's `Measured` events. The engine alone says who is idle."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rules = engine.policy.idle
        self._after_reclaim: dict[SimJob, tuple[list[Stretch], float]] = {}
        """The use and the length of what is left of each job that has been submitted again."""
        self._runs: dict[SimJob, _MeasuredRun] = {}
        self._timers: Timers[SimJob] = Timers()
        self._just_measured: list[SimJob] = []
        self._unwanted: dict[SimJob, None] = {}
        """The jobs that would be reclaimed if a waiting job could use their GPUs."""
        self._polled_at = -math.inf
        self._poll_at: float | None = None

    def next_wake(self) -> float | None:
        return earliest(self._timers.earliest(), self._poll_at)

    # Following the runs.

    def run_started(self, sim: SimJob, begins: float) -> None:
        assert sim.use is not None
        use, length = self._after_reclaim.get(sim) or (sim.use.stretches, sim.duration)
        stretches = self._joined(excerpt(use, length - sim.work_left, length, to=begins))
        quiet = [each for each in stretches if each.peak < self._rules.below]
        self._runs[sim] = _MeasuredRun(begins, begins + sim.work_left, stretches, quiet, begins)
        self._set_timer(sim, begins, math.inf)

    def run_ended(self, sim: SimJob) -> None:
        del self._runs[sim]
        self._timers.set(sim, None)
        self._unwanted.pop(sim, None)

    def notice_given(self, sim: SimJob, now: float, idle_for: float) -> None:
        """Note the job's lull, and measure it as soon as it is busy, which may rescue it."""
        run = self._runs[sim]
        run.lull = Lull(max(run.begins, now - idle_for), self._end_of_lull(sim, now))
        ahead = (each for each in run.stretches if each.until > now)
        busy = next((each for each in ahead if each.peak >= self._rules.below), None)
        self._timers.set(sim, _first_sample(busy) if busy else None)

    def look_again(self, sim: SimJob, now: float, *, runs_on: bool) -> None:
        """Measure a job whose standing has changed. It `runs_on` if its notice is withdrawn."""
        run = self._runs.get(sim)
        if run and (runs_on or not run.lull):
            run.lull = None
            self._set_timer(sim, now, now)

    # Measuring.

    def measurements(self, now: float) -> list[Measured]:
        due = dict.fromkeys(self._timers.pop_due(now))
        if self._poll_at is not None and self._poll_at <= now:
            self._poll_at = None
            self._polled_at = now
            due |= self._unwanted
        events = []
        for sim in due:
            run = self._runs[sim]
            first = bisect.bisect_right(run.stretches, run.sent_until, key=attrgetter("until"))
            past = run.stretches[first : bisect.bisect_left(run.stretches, (now,))]
            if past and past[-1].until >= now:
                events += [
                    Measured(sim.job.id, max(since, run.sent_until), min(until, now), peak)
                    for since, until, peak in past
                ]
                run.sent_until = now
                self._just_measured.append(sim)
            else:
                self._set_timer(sim, now, now)  # Nothing is known of it now, so nothing is sent.
        return events

    def plan(self, now: float, *, jobs_wait: bool) -> None:
        """Set the next measurements, once the engine has answered this step's."""
        for sim in self._just_measured:
            self._unwanted.pop(sim, None)
            if self._runs[sim].lull:
                continue
            due = self._engine.idle_step_at(sim.job.id)
            if due is None:
                self._unwanted[sim] = None
            self._set_timer(sim, now, math.inf if due is None else due)
        self._just_measured.clear()
        if jobs_wait and self._unwanted and now > self._polled_at:
            self._poll_at = max(now, self._polled_at + _POLL_INTERVAL)

    def _set_timer(self, sim: SimJob, now: float, due: float) -> None:
        """Measure at `due`, or when the next quiet stretch could count, once the job is quiet."""
        quiet = self._runs[sim].quiet
        following = bisect.bisect_left(quiet, (now,))
        if following < len(quiet):
            due = min(due, quiet[following].since + self._rules.after)
        due = max(due, now + _INSTANT)
        index = bisect.bisect_left(quiet, due, key=attrgetter("until"))
        if index == len(quiet):
            self._timers.set(sim, None)
        else:
            self._timers.set(sim, due if due > quiet[index].since else _first_sample(quiet[index]))

    def _joined(self, stretches: Iterable[Stretch]) -> list[Stretch]:
        """Join the neighbours that the policy does not tell apart."""
        below = self._rules.below
        joined: list[Stretch] = []
        for stretch in stretches:
            last = joined[-1] if joined else None
            follows = last and stretch.since - last.until < _INSTANT
            if last and follows and (last.peak < below) == (stretch.peak < below):
                joined[-1] = Stretch(last.since, stretch.until, max(last.peak, stretch.peak))
            else:
                joined.append(stretch)
        return joined

    # What a reclaim takes, and what is left of the job.

    def lull_of(self, sim: SimJob) -> Lull | None:
        return self._runs[sim].lull

    def idle_seconds(self, sim: SimJob, since: float, until: float) -> float:
        """Return for how long a run would have been measured as idle between two moments."""
        quiet = excerpt(self._runs[sim].quiet, since, until, to=0)
        return sum(each.until - each.since for each in quiet)

    def skip_lull(self, sim: SimJob, lost: float) -> float:
        """Make the job's work the `lost` seconds before its lull, and all after. Return its length.

        The lull itself is left out, or a job that starts again would be reclaimed for ever.
        """
        run = self._runs[sim]
        assert run.lull is not None
        since, until = run.lull
        assert until is not None
        redone = excerpt(run.stretches, since - lost, since, to=0)
        length = lost + run.ends - until
        rest = excerpt(run.stretches, until, run.ends, to=lost)
        self._after_reclaim[sim] = (redone + rest, length)
        return length

    def _end_of_lull(self, sim: SimJob, now: float) -> float | None:
        """Return when the job is next busy or unmeasured, since unknown is not idle."""
        run = self._runs[sim]
        brief = _BRIEF_GAP + (sim.use.step if sim.use else 0)
        idle_until = now
        for stretch in run.stretches:
            if stretch.until > now:
                if stretch.peak >= self._rules.below or stretch.since - idle_until > brief:
                    return idle_until
                idle_until = stretch.until
        return idle_until if run.ends - idle_until > brief else None


def _first_sample(stretch: Stretch) -> float:
    return min(stretch.since + _SAMPLE, stretch.until)
