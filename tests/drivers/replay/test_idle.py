"""These tests replay idle reclaim and shared cards, with results worked out by hand.

By default an idle job is warned after 2 h, gets notice 30 min later, and has 120 s of grace.
"""

import contextlib
import json
import random

import pytest

from giveway import whatif
from giveway._drivers.replay import use_feed
from giveway._drivers.replay.defaults import JobOverrides
from giveway._drivers.replay.fitting import fit_to_fleet
from giveway._drivers.replay.scenario import build_scenario
from giveway._drivers.replay.simulation import Simulation
from giveway._engine import Engine
from giveway._model.use import Stretch
from giveway._policy.load import parse_policy
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import EXTERNAL_TIER, Batch, Ending, Run, UsageInterval
from giveway._store.ledger.writing import write
from giveway.whatif._inputs import fleet_for, read_history
from tests.drivers.replay.test_simulation import run_log
from tests.support import giveway
from tests.web.checks import check_page

HEADER = "job,submit,duration,gpus,peak_use"
RECLAIM = "tiers: {standard: {reclaim_idle: true}}\n"
HOUR = 3600
STOPS_AFTER = 2.5 * HOUR + 120


@pytest.fixture
def simulate(file):
    def run(*rows, policy=RECLAIM, more="", nodes="1x4", **options):
        jobs = file("\n".join([HEADER + more, *rows]), "jobs.csv")
        policies = [file(policy, "policy.yaml")]
        options = {"sizing": False, "price": 2} | options
        report = whatif.simulate(jobs, nodes=nodes, policies=policies, **options)
        return report | {result["scheduler"]: result for result in report["results"]}

    return run


@pytest.fixture
def play(file):
    """Return a function that gives each job's runs under the engine."""

    def run(*rows, policy=RECLAIM, more="", nodes="1x4"):
        history = read_history(file("\n".join([HEADER + more, *rows]), "jobs.csv"))
        fleet = fleet_for(history, nodes)
        requests = fit_to_fleet(history, fleet)
        loaded = build_scenario(requests, fleet, parse_policy(policy), JobOverrides(), "")
        return Simulation(loaded, Engine(loaded.policy)).run()

    return run


def runs_of(played):
    return {sim.job.id: [(run.start, run.end, run.outcome) for run in sim.runs] for sim in played}


def test_a_job_that_is_idle_to_its_end_gives_its_gpus_back_and_has_not_finished(simulate):
    report = simulate("notebook,0,10h,4,90% for 1h then 0%", "next,0,1h,4,")

    ours, idle = report["giveway"], report["giveway"]["idle"]
    stopped_at = HOUR + STOPS_AFTER
    assert (ours["finished"], idle["jobs_ended"], idle["jobs_flagged"]) == (1, 1, 1)
    assert (ours["delay_s"]["jobs"], ours["delay_s"]["max"]) == (2, stopped_at)
    assert (idle["taken_back_gpu_hours"], idle["taken_back_cost"]) == (25.8667, 51.73)
    assert (idle["lost_gpu_hours"], idle["lost_cost"], idle["redone_gpu_hours"]) == (4, 8, 0)
    assert [(each["job"], each["at_s"]) for each in idle["reclaimed"]] == [("notebook", stopped_at)]
    for name in ("priority", "pooled", "fifo"):
        assert (report[name]["finished"], report[name]["idle"]["reclaims"]) == (2, 0)
        assert report[name]["delay_s"]["max"] == 10 * HOUR
    use = report["history"]["use"]
    assert (use["measured_gpu_hours"], use["measured_pct"], use["idle_gpu_hours"]) == (40, 90.9, 36)
    assert report["doubts"] == []


@pytest.mark.parametrize(
    ("checkpoint", "stops_after", "redone"),
    [("never", STOPS_AFTER, HOUR), ("25m", STOPS_AFTER, 600), ("on-notice", 2.5 * HOUR + 30, 0)],
)
def test_a_job_with_more_work_comes_back_waits_and_redoes_what_it_had_not_saved(
    simulate, checkpoint, stops_after, redone
):
    paused = f"paused,0,8h,4,90% for 1h then 0% for 6h then 90%,{checkpoint}"
    report = simulate(paused, "other,6h,2h,4,,never", more=",checkpoint")

    ours, idle = report["giveway"], report["giveway"]["idle"]
    # It is back after 7 h, waits an hour for the other, and takes 30 s to restart.
    assert (ours["finished"], ours["delay_s"]["max"]) == (2, HOUR + 30 + redone)
    assert (idle["submitted_again"], idle["jobs_ended"], idle["lost_gpu_hours"]) == (1, 0, 0)
    assert idle["redone_gpu_hours"] == round(4 * redone / HOUR, 4)
    assert idle["taken_back_gpu_hours"] == round(4 * (6 * HOUR - stops_after) / HOUR, 4)
    assert ours["cost"]["redone"] == idle["redone_cost"]
    assert report["changes"]["giveway"]["all"]["later"] == 1
    assert ours["gpus_waited_for"] == [0] * 105 + [4] * 15, "it does not wait while it is away"


@pytest.mark.parametrize(
    ("use", "runs"),
    [
        ("unknown", [(0, 36_000, "finished")]),
        ("5%", [(0, 36_000, "finished")]),
        ("0% for 2h then 90% for 1s then 0% for 2h then 90%", [(0, 36_000, "finished")]),
        ("0% for 2h then unknown for 6m then 0% for 2h", [(0, 36_000, "finished")]),
        ("0% for 2h then unknown for 4m then 4.9%", [(0, STOPS_AFTER, "reclaimed")]),
        ("0% for 151m then 90%", [(0, 36_000, "finished")]),
        ("0% for 151m then 90% for 1m then 0%", [(0, 152 * 60 + STOPS_AFTER, "reclaimed")]),
        ("90% for 449m then 0%", [(0, 36_000, "finished")]),
        ("0% for 9h", [(0, STOPS_AFTER, "reclaimed"), (32_400, 36_030, "finished")]),
        ("0% for 598m", [(0, STOPS_AFTER, "reclaimed")]),
    ],
    ids=[
        "unmeasured",
        "at the threshold",
        "a moment's work",
        "a long gap",
        "a short gap",
        "rescued in its grace",
        "rescued, and idle again",
        "ends in its grace",
        "unmeasured later",
        "telemetry trails its end",
    ],
)
def test_the_engines_rules_decide(play, use, runs):
    assert runs_of(play(f"a,0,10h,4,{use}")) == {"a": runs}


def test_exempt_jobs_are_flagged_and_kept_unless_the_policy_says_otherwise(simulate):
    rows = ["web,0,9h,1,0%,a,,yes", "vip,0,9h,1,0%,a,critical,", "kept,0,9h,1,0%,b,,no"]
    policy = "teams: {a: {reclaim_idle: true, protected: 4}}\n"

    def reclaimed(rules):
        report = simulate(*rows, policy=policy + rules, more=",team,tier,serving")
        assert report["giveway"]["idle"]["jobs_flagged"] == 3
        return [each["job"] for each in report["giveway"]["idle"]["reclaimed"]]

    assert reclaimed("") == []
    assert reclaimed("idle: {reclaim_serving: true}") == ["web"]
    assert reclaimed("idle: {reclaim_protected: true}") == ["vip"]


def test_the_hourly_cap_spaces_reclaims_out_and_takes_the_longest_idle_first(play):
    rows = [f"{name},0,9h,1,90% for {busy} then 0%" for name, busy in ("a3", "b1", "c2")]

    played = play(*rows, policy=RECLAIM + "idle: {most_per_hour: 1}")

    ends = [sim.runs[-1].end - STOPS_AFTER for sim in played]
    assert ends == [1 + 2 * HOUR, 1, 1 + HOUR]


def test_only_as_many_are_reclaimed_as_waiting_jobs_want(play):
    rows = ["a,0,20h,2,0%", "b,0,20h,2,90% for 1m then 0%", "late,10h,1h,2,"]

    runs = runs_of(play(*rows, policy=RECLAIM + "idle: {only_when_waiting: true}"))

    assert runs["a"] == [(0, 10 * HOUR + 120, "reclaimed")]
    assert (runs["b"], runs["late"][0][0]) == ([(0, 20 * HOUR, "finished")], 10 * HOUR + 120)


def test_use_follows_a_jobs_own_time_through_a_wait_and_a_preemption(play):
    rows = ["first,0,1h,4,,standard,", "a,1,9h,4,90% for 2h then 0%,standard,on-notice"]

    runs = runs_of(play(*rows, "urgent,2h,5h,4,,critical,", more=",tier,checkpoint"))

    # It has done 1 h when it gives way, so it falls idle 1 h after its restart.
    back = 7 * HOUR + 30
    assert runs["a"][1] == (back, back + 30 + HOUR + 2.5 * HOUR + 30, "reclaimed")


def test_a_job_that_was_really_reclaimed_finishes_under_no_scheduler(simulate):
    report = simulate("a,0,1h,4,0%,reclaimed,0", "b,0,1h,4,,done,1h", more=",state,start")

    assert report["history"]["use"]["already_reclaimed"] == 1
    for result in report["results"]:
        assert (result["finished"], result["idle"]["jobs_ended"]) == (1, 1)
        assert result["idle"]["reclaims"] == (result["scheduler"] == "actual")
        assert result["delay_s"]["mean"] == HOUR / 2
    assert (report["doubts"], report["notes"]) == ([], [])


def test_sizing_credits_a_reclaim_only_if_the_jobs_own_delay_allows(simulate):
    def spare(use):
        rows = [f"a,0,40h,4,{use}", "b,5h,1h,4,", "c,5h,40h,0,"]
        report = simulate(*rows, nodes="2x4", sizing=True)
        return report["smallest_fleet"]["giveway"]["spare_gpus"]

    assert spare("90% for 1h then 0%") == 4
    assert spare("90% for 1h then 0% for 38h then 90%") == 0
    assert spare("90%") == 0


def test_the_idle_time_that_is_taken_back_is_no_part_of_the_demand(simulate):
    """Four jobs hold a node each at any time, but each needs its own for under four hours."""
    rows = [f"j{n},{n * 4}h,16h,4,90% for 1h then 0%" for n in range(41)]

    reclaiming, keeping = (
        simulate(*rows, nodes="4x4", sizing=True, policy=policy)["smallest_fleet"]["giveway"]
        for policy in (RECLAIM, "{}")
    )

    assert (keeping["spare_gpus"], keeping["mean_demand"]) == (0, 15.4)
    assert (reclaiming["spare_gpus"], reclaiming["spare_when_pooled"]) == (12, 0)
    assert reclaiming["mean_demand"] == round(4 * (HOUR + STOPS_AFTER) / (4 * HOUR), 1)


@pytest.mark.parametrize(
    ("key", "value"), [("idle.requeues", 0), ("idle.longest_snooze", "1h"), ("mig.automatic", True)]
)
def test_a_key_that_a_replay_cannot_apply_is_named(simulate, key, value):
    section, name = key.split(".")

    report = simulate("a,0,10h,4,0%", policy=f"{RECLAIM}{section}: {{{name}: {value}}}")

    assert any(note.startswith(f"{key} is not applied") for note in report["notes"])


def random_rows(seed):
    chance = random.Random(seed)
    for number in range(25):
        parts = [
            (chance.choice(("0%", "0%", "3%", "90%", "unknown")), chance.choice((2, 7, 40, 90)))
            for _ in range(chance.randint(1, 6))
        ]
        use = " then ".join(f"{peak} for {seconds}" for peak, seconds in parts)
        job = (
            chance.randrange(400),
            sum(seconds for _, seconds in parts),
            chance.choice((1, 2, 4)),
        )
        tier = chance.choice(("standard", "standard", "critical"))
        saving = chance.choice(("never", "on-notice", "10s"))
        yield ",".join(map(str, (f"j{number}", *job, use, tier, saving)))


@pytest.mark.parametrize("seed", range(12))
def test_measuring_every_second_as_a_server_does_gives_the_same_runs(play, monkeypatch, seed):
    rules = f"after: 20s, warning: {(5, 30)[seed % 2]}s, most_per_hour: {(4, 99)[seed % 3 > 0]}"
    policy = f"{RECLAIM}idle: {{{rules}}}\npreemption: {{grace: 9, save_time: 3, restart_time: 2}}"
    options = {"policy": policy, "more": ",tier,checkpoint", "nodes": "2x4"}
    sparse = play(*random_rows(seed), **options)

    def every_second(feed, sim, now, due):
        feed._timers.set(sim, now + 1)

    monkeypatch.setattr(use_feed.UseFeed, "_set_timer", every_second)
    dense = play(*random_rows(seed), **options)

    assert any(run.reclaim for sim in sparse for run in sim.runs)
    assert run_log(sparse) == run_log(dense)
    assert [sim.was_flagged for sim in sparse] == [sim.was_flagged for sim in dense]


def test_the_steps_do_not_grow_with_a_jobs_length_or_its_samples(play, monkeypatch):
    steps = []
    handle = Engine.handle
    monkeypatch.setattr(Engine, "handle", lambda *args: steps.append(1) or handle(*args))
    noisy = " then ".join(["1% for 1m then 3% for 1m"] * 2000)
    rows = [f"noisy,0,300d,1,{noisy} then 0%", "busy,0,300d,1,90%"]

    played = play(*rows, policy=RECLAIM + "idle: {after: 5s, only_when_waiting: true}")

    assert [sim.was_flagged for sim in played] == [True, False]
    assert len(steps) < 10


def test_the_command_the_page_and_the_run_log_show_a_reclaim(file, tmp_path):
    jobs = file(f"{HEADER},team\n<b>,0,10h,4,90% for 1h then 0%,vision", "jobs.csv")
    words = ["simulate", jobs, "--nodes=1x4", "--price=2", "--policy", file(RECLAIM, "p.yaml")]

    said = " ".join(giveway(*words, "--html", tmp_path / "page.html").stdout.split())
    cut = json.loads(giveway(*words, "--until=5h", "--json", "--runs", tmp_path / "runs").stdout)

    assert "take back 25.87 GPU-hours ($51.73) of idle time in 1 reclaim" in said
    assert "from <b> of vision (25.87)" in said
    assert "Idle GPU-hours taken back 25.87 0.00 0.00 0.00" in said
    page = (tmp_path / "page.html").read_text()
    assert "Whose idle GPUs would Giveway take back?" in page
    assert "&lt;b&gt;</td>" in page
    assert cut["results"][0]["idle"]["taken_back_gpu_hours"] == 5.8667
    assert (tmp_path / "runs").read_text().endswith(",0,12720,preempted\n")


def test_a_history_without_use_has_no_such_figures_and_says_so(simulate):
    report = simulate("a,0,10h,4,")

    assert "use" not in report["history"]
    assert "idle" not in report["giveway"]
    assert report["notes"] == [
        "reclaim_idle is not applied, since the history has no measured use."
    ]


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        ("0.9,", "'0.9' is not a use of GPUs"),
        ("120%,", "is over 100%"),
        ("0% then 90%,", "only the last part may lack a length"),
        ("0% for ever,", "'ever' is not a duration"),
        ("0% for 2h,", "covers 2h, and the job runs for 1h"),
        ("0%,maybe", "neither yes nor no"),
    ],
)
def test_bad_use_is_refused_with_its_line(simulate, cells, problem):
    with pytest.raises(whatif.InputError, match=f"line 2.*{problem}"):
        simulate(f"a,0,1h,1,{cells}", more=",serving")


# Shared cards.

QUARTERS = "tiers: {standard: {share: 0.25}}"


@pytest.fixture
def on_card(simulate, file):
    def run(memory, *rows, policy=""):
        nodes = file(f"node,gpus,gpu_memory\nn,1,{memory}", "nodes.csv")
        return simulate(*rows, policy=policy, more=",gpu_memory", nodes=nodes)

    return run


@pytest.mark.parametrize(("card", "longest"), [("80G", 0), ("40G", HOUR), ("20G", 3 * HOUR)])
def test_a_share_grows_to_hold_its_memory_under_every_scheduler(on_card, card, longest):
    report = on_card(card, *(f"{name},0,1h,0.25,,20G" for name in "abcd"))

    assert {result["delay_s"]["max"] for result in report["results"]} == {longest}
    assert "cannot know how much they would slow each other" in " ".join(report["assumptions"])


def test_a_tiers_share_goes_to_the_jobs_that_fit_it_and_only_under_the_policy(on_card):
    small = [f"{name},0,1h,1,20%,20G" for name in "abcd"]

    report = on_card("80G", *small, "large,9h,1h,1,20%,21G", "x,20h,1h,1,20%,", policy=QUARTERS)

    assert report["giveway"]["delay_s"]["max"] == 0
    assert {report[name]["delay_s"]["max"] for name in ("priority", "pooled")} == {3 * HOUR}
    assert report["doubts"] == []
    assert [note.partition(" for ")[0].rpartition(", since ")[2] for note in report["notes"]] == [
        "it holds less GPU memory than is needed.",
        "the history does not have the GPU memory that is needed.",
        "the tier's share replaces a whole card",
    ]


@pytest.mark.parametrize("use", ["26%", ""])
def test_a_gain_from_crowding_busy_jobs_onto_a_card_is_in_doubt(on_card, use):
    report = on_card("80G", *(f"{name},0,1h,1,{use},20G" for name in "ab"), policy=QUARTERS)

    assert [doubt["kind"] for doubt in report["doubts"]] == ["slow-down-unknown"]


def test_memory_with_no_unit_is_named_and_not_used(on_card):
    report = on_card("80", "a,0,1h,0.5,,20")

    assert sum("'gpu_memory' is not used in 1 row" in note for note in report["notes"]) == 2


@pytest.mark.slow
def test_the_page_of_reclaims_works_in_a_browser(simulate, page, tmp_path):
    uses = ("90% for 1h then 0%", "90% for 1h then 0% for 6h then 90%", "90%")
    rows = [f"<b>{n},{n}h,10h,{n % 4 + 1},{uses[n % 3]},team-{n % 4}" for n in range(12)]
    report = simulate(*rows, more=",team", nodes="2x8")
    (tmp_path / "page.html").write_text(whatif.to_html(report))

    page.goto((tmp_path / "page.html").as_uri())

    listed = page.locator(".idle table").last.locator("tbody td:first-child").all_inner_texts()
    assert sorted(listed) == sorted(f"<b>{n}" for n in range(12) if n % 3 < 2)
    check_page(page, "whatif-idle")


def test_the_pods_that_shadow_mode_watched_are_reclaimed_by_their_own_tiers(tmp_path, file):
    def idle_pod(name, shadow_tier):
        names = dict.fromkeys(("key", "job", "kin", "team", "user", "node"), name)
        times = {"submitted_at": 0, "waited": 0, "started_at": 0}
        more = {"gpus": {"": 1000}, "attempt": 0, "checkpoint": "never", "tier": EXTERNAL_TIER}
        run = Run(**names, **times, **more, shadow_tier=shadow_tier)
        use = (Stretch(0, 10 * HOUR, 0),)
        return UsageInterval(run, 0, 10 * HOUR, ending=Ending("exited", ""), stretches=use)

    pods = [idle_pod("trial", "experiment"), idle_pod("kept", "standard"), idle_pod("other", None)]
    with contextlib.closing(Ledger(str(tmp_path / "ledger.db"))) as ledger:
        write(ledger, Batch("shadow of a cluster", 0, pods))
    policy = file("tiers: {standard: {}, experiment: {reclaim_idle: true}}", "policy.yaml")

    report = whatif.simulate(tmp_path / "ledger.db", nodes="1x4", policies=[policy], sizing=False)

    idle = report["results"][0]["idle"]
    assert [(each["job"], each["at_s"]) for each in idle["reclaimed"]] == [("trial", STOPS_AFTER)]
    assert idle["jobs_flagged"] == 2
    assert "The pods that shadow mode watched are replayed as" in str(report["assumptions"])
