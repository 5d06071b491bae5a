"""This module chooses a policy on the first part of a history, and checks it on the rest."""

import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from giveway._drivers.replay.scenario import Scenario
from giveway.whatif._pool import ShowProgress, no_progress, usable_cores
from giveway.whatif._tuning.changes import START, Candidate, changes_of_settings
from giveway.whatif._tuning.figures import Score, mean_figures
from giveway.whatif._tuning.guarantees import changes_of_guarantees, names_models
from giveway.whatif._tuning.judging import ERRORS_IN_ONE_TEST, Gain, gain_between, worse_figures
from giveway.whatif._tuning.parts import cut_in_two
from giveway.whatif._tuning.policy_file import PolicyFile
from giveway.whatif._tuning.race import Proof
from giveway.whatif._tuning.replays import Replays
from giveway.whatif._tuning.report import (
    Check,
    KeyChange,
    Part,
    Point,
    SearchEnd,
    TeamChange,
    Trial,
    Tuning,
    Verdict,
)
from giveway.whatif._tuning.search import TRADE_OFF_VARIANTS, Search

_CHECK_VARIANTS = range(max(ERRORS_IN_ONE_TEST))
_CHECK_REPLAYS = 2 * len(_CHECK_VARIANTS)
_FEWEST_CHECK_REPLAYS = 2 * min(ERRORS_IN_ONE_TEST)
"""These are run even if time is up, since a choice is of no use without its check."""
_MARGIN_OF_TIME = 1.2


class Tuner:
    """A Tuner runs one search. Creating it is quick, and refuses inputs that it could not use."""

    def __init__(self, scenario: Scenario, source: str, start: PolicyFile) -> None:
        self._parts = cut_in_two(scenario, source)
        first = self._parts.first
        self._changes = [
            *changes_of_guarantees(first, self._parts.cut_at),
            *changes_of_settings(first.policy),
        ]
        self._start = start
        start.check_can_change(self._changes)
        self._chosen = START
        self.is_interrupted = False
        self._is_told_to_stop = False

    def interrupt(self) -> None:
        """End the search with the best policy so far. During the check, end that."""
        self.is_interrupted = self._is_told_to_stop = True

    def run(self, began: float, seconds: float, show: ShowProgress = no_progress) -> Tuning:
        """Search, and check the choice, within so many seconds of a time on the monotonic clock."""
        deadline = began + seconds
        most_for_check = max(0, deadline - time.monotonic()) / 3

        def should_stop(replays_done: int) -> bool:
            title = f"tuning, after {replays_done:,} replays"
            show(title, min(1, (time.monotonic() - began) / seconds))
            return self._is_told_to_stop

        def time_left() -> float:
            # This goes by the first part, so not even the cost of the rest bears on the choice.
            for_check = min(most_for_check, replays.seconds_for(_CHECK_REPLAYS))
            return replays.replays_within(deadline - for_check - time.monotonic())

        with Replays(self._parts.first, usable_cores(), should_stop) as replays:
            search = Search(self._changes, replays, time_left)
            search.run()
            self._chosen = search.best
            ended_by = SearchEnd.FINISHED
            if search.replays_wanted:
                ended_by = SearchEnd.INTERRUPT if self.is_interrupted else SearchEnd.TIME
            self._is_told_to_stop = False
        time_wanted = None
        more_time = replays.seconds_for(search.replays_wanted + _CHECK_REPLAYS)
        if ended_by is SearchEnd.TIME and more_time:
            in_all = _MARGIN_OF_TIME * max(seconds, time.monotonic() - began + more_time)
            time_wanted = 60 * math.ceil(in_all / 60)

        # The choice is made. Only now is the rest looked at, and nothing in it alters the choice.
        check = None
        verdict = Verdict.NOTHING_BETTER
        if self._chosen:
            check = self._check(self._chosen, deadline, show)
            verdict = _verdict(check)
        elif search.unproven:
            check = self._check((search.unproven.change,), deadline, show)
            verdict = Verdict.UNPROVEN
        points, variants = _trade_off(replays, search.tried, self._chosen)
        first, rest, cut_at = self._parts
        return Tuning(
            verdict=verdict,
            ended_by=ended_by,
            time_wanted_s=time_wanted,
            first_part=Part(len(first.jobs), (first.jobs[0].record.submit, cut_at)),
            rest=Part(len(rest.jobs), (cut_at, rest.jobs[-1].record.submit)),
            policies_tried=len(search.tried),
            replays=len(replays),
            changes=[_trial(proof) for proof in search.proofs if proof.is_passed],
            rejected=[_trial(proof) for proof in search.proofs if not proof.is_passed],
            unproven=_trial(search.unproven) if search.unproven else None,
            trade_off=points,
            trade_off_variants=variants,
            check=check,
            notes=self._notes(),
        )

    def policy_text(self, comments: Iterable[str]) -> str:
        """Return the user's file with the chosen changes, under some paragraphs of comment."""
        return self._start.text_with(self._chosen, comments)

    def _check(self, candidate: Candidate, deadline: float, show: ShowProgress) -> Check | None:
        """Compare a policy with the user's on the rest. Return None if the user stops that."""
        policies = [START, candidate]

        def should_stop(replays_done: int) -> bool:
            show("checking on the rest of the history", replays_done / _CHECK_REPLAYS)
            return self._is_told_to_stop

        def is_late() -> bool:
            return len(replays) >= _FEWEST_CHECK_REPLAYS and time.monotonic() > deadline

        ahead = [(policy, variant) for variant in _CHECK_VARIANTS for policy in policies]
        with Replays(self._parts.rest, min(_CHECK_REPLAYS, usable_cores()), should_stop) as replays:
            for variant in _CHECK_VARIANTS:
                if not replays.run(policies, [variant], is_late, ahead):
                    break
        if self._is_told_to_stop:
            return None
        variants = replays.variants_done(policies, _CHECK_VARIANTS)
        before, after = (replays.scores(policy, variants) for policy in policies)
        teams_before, teams_after = _delays_by_team(before), _delays_by_team(after)
        return Check(
            variants=len(variants),
            before=mean_figures(before),
            after=mean_figures(after),
            gain=gain_between(before, after, ERRORS_IN_ONE_TEST[len(variants)]),
            worse=worse_figures(mean_figures(before), mean_figures(after)),
            mean_delays_s=[
                (round(old.figures.mean_delay_s, 1), round(new.figures.mean_delay_s, 1))
                for old, new in zip(before, after, strict=True)
            ],
            by_team={
                team: TeamChange(delay, teams_after[team])
                for team, delay in teams_before.items()
                if team in teams_after
            },
        )

    def _notes(self) -> list[str]:
        first = self._parts.first
        notes = []
        if names_models(first.policy):
            notes.append("Guarantees were not searched, since some name a GPU model.")
        has_guarantees = any(change.setting == "guarantees" for change in self._chosen)
        if first.policy.teams.keys() - first.stated_policy.teams.keys() and not has_guarantees:
            notes.append(
                "The replays guaranteed each team the nodes that it owns. A server does not, "
                "unless the policy states those guarantees."
            )
        return notes


def _verdict(check: Check | None) -> Verdict:
    if check is None:
        return Verdict.UNCHECKED
    if check.worse or check.gain is Gain.NONE:
        return Verdict.DID_NOT_HOLD
    # A gain in one window of the rest counts, since that window was not picked for it.
    return Verdict.UNCLEAR if check.gain is Gain.CHANCE else Verdict.HELD


def _trial(proof: Proof) -> Trial:
    change = proof.change
    keys = [
        KeyChange(".".join(edit.path), edit.before, edit.after)
        for edit in change.edits
        if edit.before != edit.after
    ]
    return Trial(
        change.title,
        change.effect,
        keys,
        proof.variants,
        proof.before,
        proof.after,
        proof.gain,
        proof.worse,
    )


def _trade_off(
    replays: Replays, tried: Sequence[Candidate], chosen: Candidate
) -> tuple[list[Point], int]:
    """Return the policies by the work that they redo, and how many variants all were run on."""
    candidates = [START, *tried]
    variants = replays.variants_done(candidates, TRADE_OFF_VARIANTS)
    if not variants:
        return [], 0
    start = mean_figures(replays.scores(START, variants))
    points = []
    for candidate in candidates:
        figures = mean_figures(replays.scores(candidate, variants))
        points.append(
            Point(
                changes=[change.title for change in candidate],
                mean_delay_s=round(figures.mean_delay_s, 1),
                redone_work_pct=figures.redone_work_pct,
                worse=worse_figures(start, figures),
                is_chosen=candidate == chosen != START,
            )
        )
    # Of policies that did alike, the one with the fewest changes stands for all.
    points.sort(key=lambda point: (point.redone_work_pct, point.mean_delay_s, len(point.changes)))
    shortest = math.inf
    for point in points:
        point.is_on_front = point.mean_delay_s < shortest
        shortest = min(shortest, point.mean_delay_s)
    return points, len(variants)


def _delays_by_team(scores: Sequence[Score]) -> dict[str, float]:
    teams = set.intersection(*(set(score.delay_by_team) for score in scores))
    return {
        team: round(float(np.mean([score.delay_by_team[team] for score in scores])), 1)
        for team in sorted(teams)
    }
