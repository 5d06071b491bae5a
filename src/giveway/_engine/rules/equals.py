"""This module says when a job may preempt one that it does not outrank.

    for fair share    another team borrows more than its own would
    in turn           the other job's team has had more for some hours
    when it starves   the other job overtook it
    for a head start  it is a new gang, and the other job is smaller and saves on notice

The first makes shares more even. A job does the next two only a few times between two arrivals or
departures, and the last in its first minutes alone. So evictions still come to an end.
"""

import math
from collections.abc import Mapping

from giveway._engine.base.job_info import RUNNING, JobInfo
from giveway._engine.base.team import Team
from giveway._engine.base.timers import earliest
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.grace import grace_cap_of, saves_in_time
from giveway._engine.rules.order import (
    Attempt,
    may_preempt,
    may_stop_running,
    overtook,
    yields_within_team,
)
from giveway._engine.state import State
from giveway._model.reasons import PreemptionReason
from giveway._policy.schema import DAY, Policy

# How long a team must have been ahead, in parts of `max_overtake`. GPUs are reserved first, so
# that short jobs can end by themselves.
_SHORT_LEAD = 0.25
_LONG_LEAD = 0.5
_LARGE_DIFFERENCE = 2 / 3
_MOST_TURNS = 16


def without_gpus_since(state: State, attempt: Attempt) -> float:
    """Return since when a borrower has waited while its team has borrowed nothing."""
    borrowed = state.quotas.usage[attempt.job.team].borrowed
    if borrowed.total or not (state.policy.fair_share.over_time and attempt.rank.is_borrowing):
        return math.inf
    return max(borrowed.since, attempt.waiting_since)


def teams_ahead_of(
    state: State, attempt: Attempt, *, to_preempt: bool
) -> tuple[frozenset[Team] | None, float | None]:
    """Return the teams whose borrowers yield to a long-waiting job, and when another team will.

    None means that fair share has no say: any job that overtook it yields.
    """
    rules = state.policy.preemption
    goes_first = attempt.starving and rules.overdue_goes_first
    if goes_first or not attempt.rank.is_borrowing:
        return None, None
    quotas = state.quotas
    own = attempt.job.team
    lead = rules.max_overtake * (_LONG_LEAD if to_preempt else _SHORT_LEAD)
    # A sweep is known to go on, so GPUs are reserved against its team as soon as that is ahead.
    sweeps = () if to_preempt else state.gated.sweeps.values()
    sweeping = {sweep.job.team for sweep in sweeps if sweep.has_more}
    without_since = without_gpus_since(state, attempt)
    ahead = []
    next_at = math.inf
    for team in quotas.candidates.borrowing[attempt.job.tier]:
        if team is own:
            continue
        # A team that has had nothing for a day gets a turn, whatever it had before.
        moment = max(without_since, quotas.usage[team].borrowed.since) + DAY
        needed = 0 if team in sweeping else lead
        moment = min(moment, quotas.fair_share.ahead_from(team, own, needed, state.now))
        if moment <= state.now:
            ahead.append(team)
        else:
            next_at = min(next_at, moment)
    return frozenset(ahead), next_at if next_at < math.inf else None


def saves_within_a_turn(job: JobInfo, policy: Policy) -> bool:
    """Say whether a job would make progress, if it ran only for a few hours at a time."""
    rules = policy.preemption
    interval = job.spec.checkpointing.interval or math.inf
    saves_often = interval <= rules.max_overtake * _LONG_LEAD
    return job.spec.comes_back and (saves_often or saves_in_time(job, rules.longest_grace, rules))


def count_turn(state: State, job: JobInfo, victims: Mapping[JobInfo, VictimCost]) -> None:
    """Count a turn that a job takes from its equals. One that throws work away is its last."""
    # A head start counts against a teammate, which may outrank it and take the place straight back.
    equals = [
        each
        for each, cost in victims.items()
        if cost.reason is PreemptionReason.STARVATION
        or (cost.reason is PreemptionReason.HEAD_START and each.team is job.team)
    ]
    if equals:
        _, used = max(job.turns, (state.epoch, 0))
        all_save = all(saves_within_a_turn(each, state.policy) for each in equals)
        job.turns = state.epoch, used + 1 if all_save else _MOST_TURNS


def has_head_start(state: State, job: JobInfo) -> bool:
    """Say whether a waiting borrower goes before its equals, and may displace smaller ones."""
    rules = state.policy.preemption
    if not job.head_start_left(rules):
        return False
    # An equal must be able to take the GPUs back. The job itself stands in for that equal.
    spec = job.spec
    if not (spec.preemptible and spec.comes_back and may_stop_running(job, job, state.policy)):
        return False
    is_due = state.head_starts.next_at(job.team.name, rules.head_start) <= state.now
    return is_due and has_room_for_a_head_start(state)


def has_room_for_a_head_start(state: State) -> bool:
    return state.head_starts.has_room(borrowed=sum(state.quotas.candidates.borrowing_gpus))


def team_passed_by(state: State, job: JobInfo) -> set[str]:
    """Return the team whose turn it is by fair share, unless that is the job's own."""
    waiting = (
        team
        for team_queues in state.queue.by_tree.values()
        for (team, tier), team_queue in team_queues.items()
        if tier == job.tier and any(each.rank.is_borrowing for each in team_queue.classes.values())
    )
    uses = state.quotas.fair_share.uses_with_past(state.now)
    first = min([job.team, *waiting], key=uses.__getitem__)
    return {first.name} - {job.team.name}


def most_gpus_of_equals(state: State, attempt: Attempt) -> int:
    """Return quickly no less than what a job could take from its equals, at any later time."""
    job = attempt.job
    index = state.quotas.candidates
    is_special = attempt.starving or job.head_start_left(state.policy.preemption)
    if attempt.rank.is_borrowing and not (is_special or state.head_starts.jobs):
        return index.borrowing_gpus[job.tier] - index.borrowing[job.tier].get(job.team, 0)
    return index.gpus_of_equals(job, borrows=attempt.rank.is_borrowing)


class Equals:
    """Equals says which of the jobs that it does not outrank one attempt may preempt."""

    takeable: dict[Team, int] = {}  # noqa: RUF012 - it is replaced, and never changed.
    """The most GPUs that fair share could take from each team."""
    teams_ahead: frozenset[Team] | None = frozenset()
    takes_turns = False
    """Whether those teams' jobs that save yield to it, which they do if its team has a backlog."""
    largest_spared = 0.0
    """Their other jobs yield only if they are larger than this."""
    may_preempt_overtakers = False
    has_head_start = False
    head_starts_over: tuple[JobInfo, ...] = ()
    """The jobs that displaced some of its team's, and have had their head start."""
    gpus = 0
    """No more than this can be taken in all."""
    next_change: float | None = None
    """When time alone will let it preempt more."""

    def __init__(self, state: State, attempt: Attempt) -> None:
        self._state = state
        self.attempt = attempt
        job = attempt.job
        rules = state.policy.preemption
        if attempt.protected or not (job.spec.may_preempt and rules.enabled):
            return
        if job.turns < (state.epoch, _MOST_TURNS):
            self._look_at_turns()
        if attempt.rank.is_borrowing and job.gpus:
            self._look_at_fair_share()
            self._look_at_head_starts()
        if self.may_preempt_overtakers or self.teams_ahead or self.has_head_start:
            self.gpus = most_gpus_of_equals(state, attempt)

    def _look_at_turns(self) -> None:
        state = self._state
        job = self.attempt.job
        if self.attempt.starving:
            self.may_preempt_overtakers = True
        elif state.policy.fair_share.over_time and self.attempt.rank.is_borrowing:
            lead = min(DAY, state.policy.preemption.max_overtake * _LONG_LEAD)
            has_backlog = state.quotas.usage[job.team].own_jobs > 1
            without_since = without_gpus_since(state, self.attempt)
            self.takes_turns = has_backlog and self._has_come(self.attempt.waiting_since + lead)
            if not self._has_come(without_since + DAY):
                self.largest_spared = job.gpus if self._has_come(without_since + lead) else math.inf
            if self.largest_spared == math.inf and not self.takes_turns:
                return
        else:
            return
        self.teams_ahead, next_ahead_at = teams_ahead_of(state, self.attempt, to_preempt=True)
        self.next_change = earliest(self.next_change, next_ahead_at)

    def _has_come(self, moment: float) -> bool:
        """If the moment is still to come, the job is to be tried again then."""
        if self._state.now < moment < math.inf:
            self.next_change = earliest(self.next_change, moment)
        return moment <= self._state.now

    def _look_at_fair_share(self) -> None:
        quotas = self._state.quotas
        job = self.attempt.job
        fair_share = quotas.fair_share
        self._gain = fair_share.weighted(job.team, self.attempt.flavor.usage)
        self._own_use = fair_share.present_use(job.team, job.tier)
        self.takeable = {}
        borrowing = quotas.candidates.borrowing[job.tier]
        for team, use in fair_share.heaviest_first(job.tier, borrowing):
            if use.total <= self._own_use.total + self._gain:
                break
            most = int(use.lead_over(self._own_use, self._gain) * use.gpus_per_unit)
            if most > 0 and self._is_time_to_share(team, use.total):
                self.takeable[team] = min(most, borrowing[team])
        self.gpus += sum(self.takeable.values())

    def _is_time_to_share(self, team: Team, use: float) -> bool:
        """Say whether a team's past use lets fair share preempt it yet.

        A small difference has to last. A large one may stand while the team is catching up.
        """
        state = self._state
        if not state.policy.fair_share.over_time:
            return True
        is_large = self._own_use.total < _LARGE_DIFFERENCE * use
        lead = state.policy.preemption.max_overtake * (-_SHORT_LEAD if is_large else _SHORT_LEAD)
        own = self.attempt.job.team
        return self._has_come(state.quotas.fair_share.ahead_from(team, own, lead, state.now))

    def _look_at_head_starts(self) -> None:
        state = self._state
        job = self.attempt.job
        rules = state.policy.preemption
        self.has_head_start = has_head_start(state, job)
        if job.head_start_left(rules):
            self._has_come(state.head_starts.next_at(job.team.name, rules.head_start))
        for other, teams in state.head_starts.displaced.items():
            if job.team.name in teams and other.phase is RUNNING and not self.has_head_start:
                over_at = other.started_at + state.head_starts.jobs[other]
                if self._has_come(over_at) and state.now < over_at + rules.head_start:
                    self.head_starts_over += (other,)
                    self.gpus += other.gpus

    def share_to_lose(self, team: Team) -> float:
        """Return the weighted use that a team can lose, and not fall behind the preemptor's."""
        use = self._state.quotas.fair_share.present_use(team, self.attempt.job.tier)
        return use.lead_over(self._own_use, self._gain)

    def reason_for(self, victim: JobInfo) -> PreemptionReason | None:
        """Return why this victim may be preempted, or None if it may not.

        FAIR_SHARE holds only while the victim's team stays ahead, which the search checks.
        """
        job = self.attempt.job
        policy = self._state.policy
        is_equal = victim.rank == self.attempt.rank
        is_teammate = victim.team is job.team and victim.tier >= job.tier
        if not (is_equal or is_teammate) or victim.phase is not RUNNING:
            return None
        if not may_preempt(job, victim, policy) or victim.is_shielded_from_equals(policy):
            return None
        if victim in self.head_starts_over:
            return PreemptionReason.HEAD_START_OVER
        is_ahead = is_equal and self.teams_ahead and victim.team in self.teams_ahead
        if is_ahead and not self.largest_spared:
            return PreemptionReason.STARVATION
        yields = (is_equal and self.teams_ahead is None) or yields_within_team(victim, job)
        if self.may_preempt_overtakers and yields and overtook(victim, job):
            return PreemptionReason.STARVATION
        if self.has_head_start and self._yields_a_head_start(victim):
            return PreemptionReason.HEAD_START
        if is_equal and 0 < victim.gpus <= self.takeable.get(victim.team, 0):
            return PreemptionReason.FAIR_SHARE
        takes_turns = is_ahead and self.takes_turns and saves_within_a_turn(victim, policy)
        is_larger = is_ahead and victim.gpus > self.largest_spared
        return PreemptionReason.STARVATION if takes_turns or is_larger else None

    def _yields_a_head_start(self, victim: JobInfo) -> bool:
        job = self.attempt.job
        policy = self._state.policy
        if victim.gpus >= job.gpus or not victim.loses_no_work:
            return False
        if victim.team is job.team and job.turns >= (self._state.epoch, _MOST_TURNS):
            return False
        return saves_in_time(victim, grace_cap_of(job, policy), policy.preemption)
