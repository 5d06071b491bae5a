"""These tests check how measurements are joined into stretches."""

import random

import pytest

from giveway._model.use import SHORTEST_LULL, RunUse, Stretch, UseRecorder, use_together


def recorded(*parts):
    """Each part is a number of seconds and a peak, which is measured once a second."""
    recorder = UseRecorder()
    peaks = [peak for seconds, peak in parts for _ in range(seconds)]
    for second, peak in enumerate(peaks):
        if peak is not None:
            recorder.add(second, second + 1, peak)
    return recorder.stretches()


def test_a_short_lull_counts_as_busy_and_a_long_one_is_exact():
    parts = [(10, 90), (299, 0), (10, 100), (1, 30), (300, 0), (1, 60), (5, None), (2, 0)]

    assert recorded(*parts) == [
        (0, 319, 100),
        (319, 320, 30),
        (320, 620, 0),
        (620, 621, 60),
        (626, 628, 0),
    ]


def test_a_job_that_flickers_for_hours_is_one_stretch():
    assert recorded(*[(1, 100), (2, 0), (1, 40)] * 5000, (1, 100)) == [(0, 20_001, 100)]


@pytest.mark.parametrize("seed", range(20))
def test_no_peak_is_lowered_no_long_lull_is_lost_and_taking_in_parts_changes_nothing(seed):
    chance = random.Random(seed)
    lengths, levels = (1, 2, 40, 350), (0, 0, 3, 8, 30, 100, None)
    parts = [(chance.choice(lengths), chance.choice(levels)) for _ in range(40)]
    peaks = [peak for seconds, peak in parts for _ in range(seconds)]
    recorder = UseRecorder()
    stored = {}
    for second, peak in enumerate(peaks):
        if peak is not None:
            recorder.add(second, second + 1, peak)
        if chance.random() < 0.3:
            stored |= {each.since: each for each in recorder.take_settled()}
    stored |= {each.since: each for each in recorder.stretches()}

    assert list(stored.values()) == recorded(*parts)
    kept = {at: peak for since, until, peak in stored.values() for at in range(since, until)}
    assert kept.keys() == {at for at, peak in enumerate(peaks) if peak is not None}
    assert all(peak >= peaks[at] for at, peak in kept.items())
    at = 0
    for seconds, peak in parts:
        if seconds > SHORTEST_LULL and peak is not None:
            assert kept[at] == kept[at + seconds - 1] == peak
        at += seconds


def test_a_gang_is_idle_only_while_all_of_its_running_pods_are_measured_idle():
    first = RunUse(0, 5000, [Stretch(0, 5000, 0), Stretch(500, 1000, 70)])
    second = RunUse(0, 4000, [Stretch(0, 2000, 0), Stretch(3000, 4000, 0)])

    assert use_together([first, second]) == [
        (0, 500, 0),
        (500, 1000, 70),
        (1000, 2000, 0),
        (3000, 5000, 0),
    ]
