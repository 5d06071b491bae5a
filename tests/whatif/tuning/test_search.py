"""These tests give the search invented scores, in which gain and luck are known."""

import math
import random

import pytest
from msgspec.structs import replace

from giveway._policy.load import parse_policy
from giveway._policy.schema import Policy
from giveway.whatif._tuning.changes import changes_of_settings, edits_of, with_changes
from giveway.whatif._tuning.figures import Figures, Score
from giveway.whatif._tuning.judging import ALLOWANCES
from giveway.whatif._tuning.search import Search
from tests.whatif.tuning.histories import OLD_RULES

CHANGES = list(changes_of_settings(Policy()))
USUAL = Figures(*[1000.0] * len(Figures.__struct_fields__))


class InventedReplays:
    """Each change multiplies some figures, and luck multiplies those that are `lucky`."""

    def __init__(self, effects, luck=0, seed=0, lucky=("mean_delay_s",)):
        self.effects, self.luck, self.seed, self.lucky = effects, luck, seed, lucky
        self.done = {}

    def run(self, candidates, variants, is_late, ahead=()):
        for task in ((each, variant) for variant in variants for each in candidates):
            if task not in self.done:
                if is_late():
                    return False
                self.done[task] = self.score([change.title for change in task[0]], task[1])
        return True

    def scores(self, candidate, variants):
        return [self.done[candidate, variant] for variant in variants]

    def score(self, titles, variant):
        luck = random.Random(f"{self.seed} {titles} {variant}")
        factors = [(key, luck.lognormvariate(0, self.luck)) for key in self.lucky]
        factors += [each for title in titles for each in self.effects.get(title, {}).items()]
        figures = USUAL
        for key, factor in factors:
            figures = replace(figures, **{key: getattr(figures, key) * factor})
        return Score(figures, [figures.mean_delay_s] * 4, {})

    def variants_of(self, title):
        return [variant for each, variant in self.done if [c.title for c in each] == [title]]


class LuckyAtFirst(InventedReplays):
    """A change halves the delay on the four variants that pick it, and on no others."""

    def score(self, titles, variant):
        is_lucky = "patience: 1h" in titles and variant < 4
        return super().score([*titles, "luck"] if is_lucky else titles, variant)


def searched(replays, most_replays=math.inf, changes=CHANGES):
    search = Search(changes, replays, lambda: most_replays - len(replays.done))
    search.run()
    return search


def chosen(effects, luck=0, seed=0, most_replays=math.inf):
    search = searched(InventedReplays(effects, luck, seed), most_replays)
    return [change.title for change in search.best]


def test_luck_is_seldom_taken_for_a_gain():
    assert sum(bool(chosen({}, luck=0.15, seed=seed)) for seed in range(60)) <= 6


def test_a_real_gain_is_found_through_the_same_luck_in_sixty_replays():
    effects = {"head_start: 1h": {"mean_delay_s": 0.7}}

    assert sum("head_start: 1h" in chosen(effects, 0.15, seed, 60) for seed in range(20)) >= 16


def test_the_best_value_of_each_key_is_taken_but_no_trifle():
    gains = {"patience: 1h": 0.8, "patience: 6h": 0.7, "head_start: 0s": 0.9, "half_life: 6h": 0.98}

    effects = {title: {"mean_delay_s": factor} for title, factor in gains.items()}

    assert chosen(effects) == ["patience: 6h", "head_start: 0s"]


TOGETHER = "defaults for the rules of 0.1.0"


def from_old_rules(gains, policy=OLD_RULES):
    start = parse_policy(policy)
    effects = {title: {"mean_delay_s": factor} for title, factor in gains.items()}
    return start, searched(InventedReplays(effects), changes=list(changes_of_settings(start)))


def test_old_rules_that_gain_only_together_are_replaced_together_and_then_left_alone():
    start, search = from_old_rules({TOGETHER: 0.5, "patience: 6h": 0.9, "half_life: 6h": 0.9})

    assert [change.title for change in search.best] == [TOGETHER, "half_life: 6h"]
    tuned = with_changes(start, search.best[:1])
    assert (tuned.preemption, tuned.fair_share) == (Policy().preemption, Policy().fair_share)


def test_replacing_old_rules_together_spares_a_key_that_was_changed_or_is_the_users_own():
    policy = OLD_RULES.replace("head_start: 0", "head_start: 2m")
    start, search = from_old_rules({"patience: 6h": 0.5, TOGETHER: 0.9}, policy)

    keys = [edit.path[-1] for edit in edits_of(search.best)]
    assert keys == ["patience", "overdue", "victim_order", "guarantee_order", "over_time"]
    assert with_changes(start, search.best).preemption.patience == 6 * 3600


def test_one_old_rule_is_tried_by_itself_only():
    gains = {TOGETHER: 0.5, "over_time: true": 0.9}
    _, search = from_old_rules(gains, "fair_share: {over_time: false}")

    assert [change.title for change in search.best] == ["over_time: true"]


@pytest.mark.parametrize("figure", sorted(set(Figures.__struct_fields__) - {"mean_delay_s"}))
def test_no_other_figure_is_spent_on_the_mean(figure):
    factor = 1.7 if figure == "longest_delay_s" else 1.01 + ALLOWANCES[figure].fraction

    assert chosen({"patience: 1h": {"mean_delay_s": 0.1, figure: factor}}) == []


def test_with_little_time_enough_is_kept_to_prove_one_change():
    search = searched(InventedReplays({CHANGES[0].title: {"mean_delay_s": 0.5}}), most_replays=28)

    assert search.best == (CHANGES[0],)
    assert search.replays_wanted


def test_a_proof_that_cannot_pass_ends_early_and_leaves_time_for_the_next():
    replays = LuckyAtFirst({"luck": {"mean_delay_s": 0.5}, "head_start: 1h": {"mean_delay_s": 0.8}})

    search = searched(replays)

    refused, passed = search.proofs[:2]
    assert (refused.change.title, refused.variants, refused.gain) == ("patience: 1h", 4, "none")
    assert (passed.change.title, passed.variants, passed.is_passed) == ("head_start: 1h", 6, True)


def test_a_change_that_makes_no_difference_or_plainly_harms_is_soon_dropped():
    harmful = {"mean_delay_s": 0.5, "redone_work_pct": 3}
    small = {each.title: {"mean_delay_s": 0.9 + n / 500} for n, each in enumerate(CHANGES[:3])}
    replays = InventedReplays({"patience: 1h": harmful, **small})

    searched(replays, most_replays=len(CHANGES) + 1 + 18)

    assert replays.variants_of("patience: 1h") == replays.variants_of("head_start: 1h") == [0]
    assert replays.variants_of(CHANGES[0].title)[:4] == [0, 1, 2, 3]


def test_luck_in_the_other_figures_does_not_keep_the_best_change_from_its_proof():
    effects = {"head_start: 1h": {"mean_delay_s": 0.5}}
    lucky = ("mean_delay_s", "guarantee_wait_mean_s", "guarantee_wait_p99_s", "redone_work_pct")
    reached = 0
    for seed in range(20):
        replays = InventedReplays(effects, 0.15, seed, lucky)
        searched(replays, most_replays=40)
        reached += 4 in replays.variants_of("head_start: 1h")

    assert reached >= 14


def test_a_change_that_time_left_unproven_is_named_and_the_replays_wanted_settle_it():
    effects = {CHANGES[0].title: {"mean_delay_s": 0.6}}

    short = searched(InventedReplays(effects, luck=0.05), most_replays=24)
    longer = searched(InventedReplays(effects, luck=0.05), 24 + short.replays_wanted)

    assert (short.best, short.unproven.gain) == ((), "chance")
    assert longer.best == (short.unproven.change,)


def test_allowances_do_not_add_up_over_several_changes():
    effect = {"mean_delay_s": 0.5, "protected_mean_s": 1.015}

    assert len(chosen({"patience: 1h": effect, "head_start: 1h": effect})) == 1
