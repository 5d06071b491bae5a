"""Layouts follow the demand that lasts, by the one order, and go back when a change fails."""

import pytest

from giveway._engine import MigNeed, MigState, plan_mig_layouts
from giveway._model import decisions, events, reasons
from giveway._model.mig_changes import MigStep
from giveway._model.reasons import LayoutObstacle
from giveway._model.resources import DeviceRequest, DeviceState, SharingMode
from giveway._policy.advice import fleet_warnings, policy_warnings
from giveway._protocol.errors import UserError
from tests.engine.constraints import constraints
from tests.engine.devices import GIB, isolated, profile
from tests.engine.repartition.fleet import Fleet, cut_into

SMALL, HALF = "1g.10gb", "3g.40gb"
SEVEN = cut_into(*[SMALL] * 7)
everywhere = pytest.mark.parametrize(
    "strategy", [None, "mixed", pytest.param("single", marks=pytest.mark.slow)]
)


def ask_by_command(fleet, name, *, stops_jobs, clock_ahead=0):
    [plan], _ = plan_mig_layouts(MigState(tuple(fleet.survey()), ((MigNeed(name), 1),)))
    fleet.store(plan.as_change(fleet.now + clock_ahead, stops_jobs=stops_jobs))


@pytest.mark.parametrize("strategy", [None, "mixed", "single"])
def test_a_card_is_cut_once_demand_has_lasted_and_made_whole_when_that_is_wanted(strategy):
    fleet = Fleet([None], strategy=strategy)
    small = fleet.slice(SMALL, duration="5m")
    fleet.wait("9m")
    assert small.reason.obstacle is LayoutObstacle.DEMAND_IS_NEW
    assert "(1m to go)" in small.reason.describe(fleet.now)

    fleet.wait("2m")
    assert small.reason.kind == "mig-change"
    fleet.wait("3m")
    assert small.running
    told = [each.reason.kind for each in fleet.decisions if isinstance(each, decisions.Wait)]
    assert {"mig-layout-stays", "mig-change"} <= {*told}

    whole = fleet.submit("b")
    fleet.wait("50m")
    assert whole.reason.obstacle is LayoutObstacle.JUST_CHANGED
    fleet.wait("15m")
    assert whole.running
    assert fleet.engine.capacity["*"] == 1000, "the old slices count as failed GPUs"
    assert fleet.engine.mig_outcomes()[MigStep.DONE] == 2


def test_two_halves_get_one_card_cut_in_two():
    fleet = Fleet([None], strategy="mixed")
    half = DeviceRequest((SharingMode.MIG,), size=500, is_fraction=True)
    jobs = [fleet.submit("a", device_request=half) for _ in range(2)]

    fleet.wait("15m")

    assert fleet.profiles() == [[HALF, HALF]]
    assert all(job.running for job in jobs)


@pytest.mark.parametrize("rules", [{"automatic": False}, {"nodes": ["gpu-*"]}, {"cards": [1]}])
def test_nothing_changes_on_cards_that_the_policy_has_not_opened(rules):
    fleet = Fleet([None], **rules)
    job = fleet.slice(SMALL)
    fleet.wait("1h")

    assert fleet.steps == []
    assert isinstance(job.reason, reasons.NoSuchDevice)
    assert fleet.engine.why_never(job.job) == job.reason


@pytest.mark.parametrize("key", ["nodes", "cards"])
def test_an_empty_list_does_not_open_everything(key):
    with pytest.raises(UserError, match=f"mig.{key}: the list is empty"):
        Fleet([None], **{key: []})


@pytest.mark.parametrize(
    ("rules", "saying"),
    [
        ({"automatic": False, "cards": [0]}, "open nothing without mig.automatic"),
        ({"at_once": 0}, "no layout is ever changed"),
        ({"nodes": ["n*", "gpu-*"]}, "'gpu-*', which matches no node"),
        ({"cards": [0, 1]}, "has 1, and no node has such a GPU"),
    ],
)
def test_keys_that_would_do_nothing_draw_a_warning(rules, saying):
    engine = Fleet([None], **rules).engine
    warnings = policy_warnings(engine.policy)
    warnings += fleet_warnings(engine.policy, engine.capacity, engine.nodes())

    [warning] = (each for each in warnings if each.startswith("mig."))
    assert saying in warning


def test_a_job_is_accepted_if_some_layout_would_serve_it():
    fleet = Fleet([None, SEVEN]).team("small", limit=0.2).wait("1m")

    def is_refused(*arguments, **traits):
        return fleet.engine.why_never(fleet.make(*arguments, **traits).job) is not None

    assert not is_refused(device_request=profile(HALF))
    assert not is_refused(gpus=2)
    assert is_refused(gpus=3)
    assert is_refused(device_request=profile("3g.71gb"))
    assert is_refused(device_request=profile(HALF), cpus=65)
    assert is_refused("small", device_request=profile(HALF))


@pytest.mark.parametrize("strategy", [None, "mixed"])
@pytest.mark.parametrize(("limit", "cards"), [(8, 3), (0.9, 1)])
def test_as_many_cards_are_cut_as_the_jobs_could_use(strategy, limit, cards):
    fleet = Fleet([None] * 4, strategy=strategy).team("a", limit=limit)
    jobs = [fleet.slice(HALF) for _ in range(5)]
    fleet.wait("3h")

    assert sum(layout is not None for layout in fleet.profiles()) == cards
    assert sum(job.running for job in jobs) == min(5, 2 * cards)
    assert len(fleet.planned()) == 1


def test_the_rest_of_a_card_goes_to_other_waiting_jobs():
    fleet = Fleet([None])
    jobs = [fleet.slice(HALF), fleet.slice("2g.20gb", "b"), fleet.slice(SMALL, "c")]
    fleet.wait("15m")

    assert all(job.running for job in jobs)


def test_one_machine_cuts_the_free_part_of_a_busy_card():
    fleet = Fleet([cut_into(HALF, SMALL, SMALL, SMALL, SMALL)])
    safe = fleet.slice(HALF, tier="critical")
    job = fleet.slice("4g.40gb")
    fleet.wait("15m")

    assert job.running
    assert safe.running
    assert len(safe.starts) == 1


def test_only_the_slices_in_the_way_are_cleared():
    fleet = Fleet([SEVEN])
    low = [fleet.slice(SMALL, "b", tier="experiment") for _ in range(7)]
    job = fleet.slice("2g.20gb")
    fleet.wait("20m")

    assert job.running
    assert len(fleet.cleared()) == 2
    assert sum(len(each.starts) == 1 and each.running for each in low) == 5


@everywhere
def test_a_lower_tier_gets_notice_and_saves_before_its_card_is_cut(strategy):
    fleet = Fleet([None], strategy=strategy)
    low = fleet.run("b", tier="experiment")
    cpu_only = fleet.run("b", 0, tier="experiment")
    job = fleet.slice(HALF)
    fleet.wait("5h")

    [notice] = low.notices
    assert f"a new MIG layout for job {job.id}" in notice.reason.describe(fleet.now)
    assert job.running
    assert cpu_only.notices == []
    assert low.reason.obstacle is LayoutObstacle.BUSY


@everywhere
@pytest.mark.parametrize(
    ("holder", "asker", "rules"),
    [
        ({"tier": "critical"}, "critical", {}),
        ({"team": "guaranteed", "tier": "experiment"}, "standard", {}),
        ({"team": "guaranteed", "tier": "experiment"}, "critical", {}),
        ({"tier": "standard"}, "standard", {}),
        ({"tier": "standard"}, "experiment", {}),
        ({"tier": "experiment", "preemptible": False}, "critical", {}),
        ({"tier": "experiment"}, "critical", {"preempt": False}),
        ({"tier": "experiment", "disruption_budgets": (("pdb", 1),)}, "critical", {}),
    ],
)
def test_jobs_that_may_not_be_stopped_keep_their_card(strategy, holder, asker, rules):
    fleet = Fleet([None], strategy=strategy, **rules).guarantee(guaranteed=1)
    fleet.send(events.DisruptionBudgetChanged("pdb", 0))
    fleet.run(**{"team": "b"} | holder)
    job = fleet.slice(SMALL, tier=asker)
    fleet.wait("8h")

    assert fleet.steps == []
    assert job.reason.obstacle is LayoutObstacle.BUSY


def test_a_small_job_does_not_soon_throw_away_unsaved_work():
    fleet = Fleet([None])
    fleet.run("b", tier="experiment", checkpoint="never", since="10h")
    job = fleet.slice(SMALL)

    assert fleet.wait("3h").steps == []
    fleet.wait("22h")
    assert job.running


def test_a_stream_of_equals_does_not_keep_a_whole_card_job_out_for_ever():
    fleet = Fleet([SEVEN])
    fleet.slice(SMALL, "b", duration="2h")
    whole = fleet.submit("a")
    for _ in range(5):
        fleet.slice(SMALL, "b", duration="2h")
        fleet.wait("1h")
    fleet.slice(SMALL, "b")
    assert fleet.steps == []

    fleet.wait("90m")
    assert whole.running
    assert len(fleet.wait("24h").planned()) == 1


def test_idle_cards_are_not_cut_from_under_a_job_that_is_ahead():
    fleet = Fleet([None, None])
    fleet.run("c", tier="critical")
    fleet.submit("b", 2)
    job = fleet.slice(SMALL, tier="experiment")
    fleet.wait("1h")

    assert job.reason.obstacle is LayoutObstacle.WANTED_AS_IT_IS


@everywhere
@pytest.mark.parametrize("how", ["reserved", "failed"])
def test_cards_that_are_set_aside_are_left_alone(strategy, how):
    fleet = Fleet([None], strategy=strategy)
    if how == "reserved":
        fleet.team("b").reserve(team="b", gpus=1, after="40m")
    else:
        fleet.set_cards("n0", [0], DeviceState.FAILED)
    job = fleet.slice(SMALL)
    fleet.wait("30m")

    assert job.reason.obstacle is LayoutObstacle.SET_ASIDE


@everywhere
def test_nothing_is_cut_for_a_job_that_would_not_start_anyway(strategy):
    fleet = Fleet([None], strategy=strategy).team("full", limit=0.1)
    fleet.slice(SMALL, cpus=65)
    fleet.slice(SMALL, gpus=8)
    fleet.slice(SMALL, "full")
    fleet.slice(SMALL, extended=(("rdma", 1),))
    fleet.submit(device_request=isolated(200 * GIB))

    assert fleet.wait("2h").steps == []


def test_a_gang_gets_node_after_node_but_none_if_all_would_not_do():
    fleet = Fleet([SEVEN], [SEVEN], [SEVEN], strategy="mixed")
    fleet.submit(tasks=4)
    assert fleet.wait("1h").steps == []

    gang = fleet.submit(tasks=2)
    fleet.wait("3h")
    assert gang.running
    assert [each.node for each in fleet.planned()] == ["n0", "n1"]


def test_a_card_is_cut_only_once_for_one_wait_of_a_job():
    """Here its node selector keeps it out, of which this driver has said nothing."""
    fleet = Fleet([None])
    job = fleet.slice(HALF, tier="critical", constraints=constraints(zone="elsewhere"))
    whole = fleet.run("b")
    fleet.wait("12h")

    assert len(fleet.planned()) == 2
    assert job.reason.obstacle is LayoutObstacle.ALREADY_TRIED
    assert whole.running


@everywhere
def test_a_change_is_called_off_if_its_job_goes_or_a_newcomer_takes_the_card(strategy):
    fleet = Fleet([None], strategy=strategy)
    job = fleet.slice(SMALL)
    fleet.wait("10m")
    newcomer = fleet.submit("b", duration="5m")
    fleet.wait("1m")
    assert fleet.records["n0"].problem == f"it may not stop job {newcomer.id}"
    assert newcomer.notices == []

    fleet.wait("61m")
    assert fleet.records["n0"].step is MigStep.CLEARING
    fleet.cancel(job)
    fleet.wait("1m")
    assert fleet.records["n0"].problem == "no job waits for it any longer"
    assert fleet.submit("b").running


def test_a_job_that_does_not_go_ends_the_change_at_the_deadline():
    fleet = Fleet([None])
    stuck = fleet.run("b", tier="experiment", exits=False)
    fleet.slice(SMALL, tier="critical")
    fleet.wait("1h")

    assert fleet.records["n0"].problem.startswith(f"job {stuck.id} had not left after")
    assert fleet.drains == {}


@everywhere
def test_a_failure_goes_back_and_each_one_doubles_the_pause(strategy):
    fleet = Fleet([None], strategy=strategy)
    fleet.outcomes = ["in use", None] * 2
    job = fleet.slice(SMALL)
    fleet.wait("20m")
    assert fleet.profiles() == [None]
    assert fleet.records["n0"].describe().endswith("has failed, and the old one is back: in use")
    assert job.reason.obstacle is LayoutObstacle.LAST_FAILED

    for _ in range(7):
        fleet.wait("1h").restart()
    first, second, third = (each.planned_at for each in fleet.planned())
    assert [(second - first) // 3600, (third - second) // 3600] == [2, 4]
    assert job.running
    assert fleet.records["n0"].failures == 0


def test_a_node_that_cannot_go_back_stays_drained_and_stops_further_changes():
    fleet = Fleet([None], [None], strategy="mixed")
    fleet.outcomes = ["hang"]
    job = fleet.slice(SMALL)
    fleet.wait("3h")

    assert [each.step for each in fleet.steps[2:]] == ["cutting", "reverting", "broken"]
    assert job.reason.obstacle is LayoutObstacle.ANOTHER_CHANGE
    assert fleet.submit("b").nodes == ["n1"]
    assert fleet.submit("b").waiting


@everywhere
@pytest.mark.parametrize(
    ("tier", "stops_jobs", "step"),
    [
        ("standard", True, "done"),
        ("standard", False, "called-off"),
        ("critical", True, "called-off"),
    ],
)
def test_a_command_stops_jobs_only_if_told_to_and_no_protected_one(
    strategy, tier, stops_jobs, step
):
    fleet = Fleet([None], strategy=strategy, automatic=False)
    job = fleet.run(tier=tier)
    ask_by_command(fleet, HALF, stops_jobs=stops_jobs)
    fleet.wait("5m")

    assert fleet.records["n0"].step == step
    assert len(job.notices) == (step == "done")


def test_a_plan_for_cards_that_have_changed_since_is_called_off():
    fleet = Fleet([None], automatic=False)
    ask_by_command(fleet, HALF, stops_jobs=False)
    stale = fleet.records["n0"]
    fleet.wait("5m").store(stale)

    assert fleet.wait("1m").records["n0"].problem == "GPU 0 has changed since it was planned"


def test_a_command_whose_clock_is_ahead_drains_at_once_even_so():
    fleet = Fleet([None], automatic=False)
    fleet.outcomes = ["hang"]
    ask_by_command(fleet, HALF, stops_jobs=False, clock_ahead=7200)

    assert fleet.wait("3m").records["n0"].step is MigStep.CUTTING
    assert fleet.submit(time_limit="1m").waiting
