"""These tests give the search invented scores, in which gain and luck are known."""

import math
import random

import pytest
from msgspec.structs import replace

from giveway._policy.schema import Policy
from giveway.whatif._tuning.changes import changes_of_settings
from giveway.whatif._tuning.figures import Figures, Score
from giveway.whatif._tuning.judging import ALLOWANCES
from giveway.whatif._tuning.search import Search

CHANGES = list(changes_of_settings(Policy()))
USUAL = Figures(*[1000.0] * len(Figures.__struct_fields__))


class InventedReplays:
    """Each change multiplies some figures, and luck multiplies the mean delay."""

    def __init__(self, effects, luck, seed):
        self.effects, self.luck, self.seed = effects, luck, seed

    def run(self, candidates, variants, is_late):
        return True

    def variants_done(self, candidates, variants):
        return list(variants)

    def scores(self, candidate, variants):
        return [self.score([change.title for change in candidate], each) for each in variants]

    def score(self, titles, variant):
        luck = random.Random(f"{self.seed} {titles} {variant}").lognormvariate(0, self.luck)
        figures = replace(USUAL, mean_delay_s=1000 * luck)
        for title in titles:
            for key, factor in self.effects.get(title, {}).items():
                figures = replace(figures, **{key: getattr(figures, key) * factor})
        return Score(figures, [figures.mean_delay_s] * 4, {})


def chosen(effects, luck=0, seed=0):
    search = Search(CHANGES, InventedReplays(effects, luck, seed), math.inf)
    search.run()
    return [change.title for change in search.best]


def test_luck_is_seldom_taken_for_a_gain():
    assert sum(bool(chosen({}, luck=0.15, seed=seed)) for seed in range(60)) <= 6


def test_a_real_gain_is_found_through_the_same_luck():
    effects = {"head_start: 1h": {"mean_delay_s": 0.7}}

    assert sum("head_start: 1h" in chosen(effects, 0.15, seed) for seed in range(20)) >= 18


def test_the_best_value_of_each_key_is_taken_but_no_trifle():
    gains = {"patience: 1h": 0.8, "patience: 6h": 0.7, "head_start: 0s": 0.9, "half_life: 6h": 0.98}

    effects = {title: {"mean_delay_s": factor} for title, factor in gains.items()}

    assert chosen(effects) == ["patience: 6h", "head_start: 0s"]


@pytest.mark.parametrize("figure", sorted(set(Figures.__struct_fields__) - {"mean_delay_s"}))
def test_no_other_figure_is_spent_on_the_mean(figure):
    factor = 1.7 if figure == "longest_delay_s" else 1.01 + ALLOWANCES[figure].fraction

    assert chosen({"patience: 1h": {"mean_delay_s": 0.1, figure: factor}}) == []


class SlowReplays(InventedReplays):
    """Each replay takes a second, by a clock of its own."""

    def __init__(self, effects):
        super().__init__(effects, luck=0, seed=0)
        self.done = set()

    def monotonic(self):
        return len(self.done)

    def seconds_for(self, replays):
        return replays

    def run(self, candidates, variants, is_late):
        for task in ((each, variant) for variant in variants for each in candidates):
            if task not in self.done and is_late():
                return False
            self.done.add(task)
        return True

    def variants_done(self, candidates, variants):
        return [v for v in variants if all((each, v) in self.done for each in candidates)]


def test_with_little_time_enough_is_kept_to_prove_one_change(monkeypatch):
    replays = SlowReplays({CHANGES[0].title: {"mean_delay_s": 0.5}})
    monkeypatch.setattr("giveway.whatif._tuning.search.time", replays)
    search = Search(CHANGES, replays, deadline=22)

    search.run()

    assert (search.best, search.is_cut_short) == ((CHANGES[0],), True)
    assert len(replays.done) <= 22


def test_allowances_do_not_add_up_over_several_changes():
    effect = {"mean_delay_s": 0.5, "protected_mean_s": 1.015}

    assert len(chosen({"patience: 1h": effect, "head_start: 1h": effect})) == 1
