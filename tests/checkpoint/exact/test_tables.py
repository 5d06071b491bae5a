"""These tests run each framework's table. A table is imported late, since it needs PyTorch."""

import importlib

import pytest

from tests.checkpoint.runs import need

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]

FRAMEWORKS = ["pytorch", "lightning", "transformers"]


def load(name):
    need("torch", "torchdata", "lightning", "transformers")
    return importlib.import_module(f"tests.checkpoint.exact.{name}")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_that_is_preempted_at_every_step_ends_as_one_left_alone(give_notice, framework):
    table = load(f"{framework}_table")
    cheap = {name: each for name, each in table.TRAININGS.items() if name not in table.COSTLY}

    assert load("trial").differences(cheap, give_notice) == ""


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_whole_table(give_notice, framework, one_by_one):
    trainings = load(f"{framework}_table").TRAININGS

    assert load("trial").differences(trainings, give_notice, one_by_one=one_by_one) == ""


def test_the_table_has_every_scheduler_of_pytorch():
    table = load("pytorch_table")

    assert set(table.schedules.__all__) - {"LRScheduler"} <= set(table.TRAININGS)
