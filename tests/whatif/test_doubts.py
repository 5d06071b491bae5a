"""A figure of a replay is right, or is in doubt and then gets no headline and no price."""

import json
import re

import pytest

from giveway import whatif
from tests.audit.dumps import Dump
from tests.support import giveway

HEADER = "job,team,submit,start,duration,gpus"
DAY = 86400
GAIN_AND_SIZING = ["gain", "spare-gpus", "saving"]


def week(*more_rows, wait=0, days=8):
    """Return a history in which a job of 8 GPUs arrives each day, and runs for all of it."""
    rows = [f"j{day},a,{day * DAY},{day * DAY + wait},{DAY},8" for day in range(days)]
    return "\n".join([HEADER, *rows, *more_rows])


def doubts_of(report):
    return {doubt["kind"]: doubt["figures"] for doubt in report["doubts"]}


def tiles_of(report):
    """Return the large figures at the top of the page."""
    return re.findall(
        r'<div class="card"><span>.*?</span>\s*<b.*?>(.*?)</b>', whatif.to_html(report)
    )


def test_with_no_doubt_the_gain_and_the_saving_are_the_headline(file):
    report = whatif.simulate(file(week()), nodes="3x8", price=2)

    assert report["doubts"] == []
    assert report["smallest_fleet"]["giveway"]["yearly_saving"] == 16 * 2 * 8760
    assert tiles_of(report) == ["$280,320", "0s", "0", "0"]
    assert "would save $280,320 a year" in report["summary"][-1]


@pytest.mark.parametrize(
    ("history", "kind", "figures"),
    [
        (week(wait=3600), "unexplained-waits", GAIN_AND_SIZING),
        (week("huge,a,0,0,36000,64"), "jobs-left-out", GAIN_AND_SIZING),
        (week("never,a,5,,,8"), "jobs-missing", ["spare-gpus", "saving"]),
        (week(days=2), "short-period", ["saving"]),
        (week(f"stray,a,{400 * DAY},{400 * DAY},60,1"), "short-period", ["saving"]),
    ],
    ids=["unexplained", "too large", "never started", "short", "gap"],
)
def test_a_doubted_figure_gets_no_headline_and_no_price(file, history, kind, figures):
    report = whatif.simulate(file(history), nodes="3x8")

    assert doubts_of(report) == {kind: figures}
    assert report["smallest_fleet"]["giveway"]["yearly_saving"] is None
    summary = " ".join(report["summary"])
    assert summary.startswith(report["doubts"][0]["text"])
    assert "$" not in summary
    assert ("mean delay would be" in summary) == ("gain" not in figures)
    assert ("of the 24 GPUs" in summary) == ("spare-gpus" not in figures)
    assert tiles_of(report) == ([] if "gain" in figures else ["0s", "0", "0"])


def sacct(*more_rows):
    """Return what `week` does, as Slurm would."""
    header = "Cluster|JobID|State|Submit|Start|End|Timelimit|AllocTRES"
    days = [f"2030-03-0{day}T00:00:00" for day in range(1, 10)]
    rows = [
        f"a|{n}|COMPLETED|{days[n]}|{days[n]}|{days[n + 1]}|1:00:00|gres/gpu=8" for n in range(8)
    ]
    return "\n".join([header, *rows, *more_rows])


def with_no_end(state):
    rows = [f"j{day},done,{day * DAY},{day * DAY},{(day + 1) * DAY},8" for day in range(8)]
    return "\n".join(["job,state,submit,start,end,gpus", *rows, f"open,{state},0,0,,8"])


BEGUN = "2030-03-01T00:00:00|2030-03-01T00:00:00"
NODES = "NodeName=g[1-3] Gres=gpu:8\n"
SIZING = GAIN_AND_SIZING[1:]
OTHER_FLEET = {"other-fleet": GAIN_AND_SIZING}
OTHER_COST = {"other-fleet": [*GAIN_AND_SIZING, "cost"]}
LEFT_OUT = {"jobs-left-out": GAIN_AND_SIZING}
READINGS = {
    "step": (sacct(f"a|1.0|COMPLETED|{BEGUN}|Unknown||gres/gpu=8"), NODES, {}),
    "cut row": (sacct(f"a|9|COMPLETED|{BEGUN}"), NODES, LEFT_OUT),
    "failed in Slurm": (sacct(f"a|9|FAILED|{BEGUN}|Unknown||gres/gpu=8"), NODES, LEFT_OUT),
    "runaway": (
        sacct(f"a|9|RUNNING|{BEGUN}|Unknown|1:00:00|gres/gpu=8"),
        NODES,
        {"ends-unknown": SIZING},
    ),
    "clusters": (sacct(f"b|9|RUNNING|{BEGUN}|Unknown||gres/gpu=8"), NODES, OTHER_FLEET),
    "failed": (with_no_end("FAILED"), NODES, LEFT_OUT),
    "no state": (with_no_end(""), NODES, {"ends-unknown": GAIN_AND_SIZING}),
    "running": (with_no_end("Running"), NODES, {}),
    "no start": (week(f"big,a,0,,{9 * DAY},8", days=12), NODES, {"jobs-missing": SIZING}),
    "include": (week(), NODES + "Include gone.conf", OTHER_COST),
    "cloud": (week(), NODES + "NodeName=c1 Gres=gpu:8 State=CLOUD", OTHER_COST),
    "on demand": (week(), "NODELIST GRES STATE\ng[1-3] gpu:8 idle~", OTHER_COST),
    "saving power": (week(), NODES[:-1] + " CPUTot=8 State=IDLE+POWERED_DOWN", {}),
    "down": (week(), NODES + "DownNodes=g1", OTHER_FLEET),
    "future": (week(), NODES + "NodeName=f1 Gres=gpu:8\nDownNodes=f1 State=FUTURE", {}),
    "futr": (week(), "NODELIST GRES STATE\ng[1-3] gpu:8 mix\nf1 gpu:8 futr", {}),
}


@pytest.mark.parametrize("case", READINGS)
def test_what_a_reader_is_unsure_of_gets_no_price(file, case):
    history, nodes, doubts = READINGS[case]

    report = whatif.simulate(file(history), nodes=file(nodes, "nodes"))

    assert doubts_of(report) == doubts
    assert (report["smallest_fleet"]["giveway"]["yearly_saving"] is None) == bool(doubts)
    assert report["fleet"]["gpus"] == (32 if case == "cloud" else 24)


def test_another_fleet_leaves_a_gain_over_another_replay_standing(file):
    report = whatif.simulate(file(week()), nodes=file(NODES + "DownNodes=g1", "n"), today="pooled")

    assert doubts_of(report) == {"other-fleet": SIZING}


def test_today_is_not_ignored_in_silence(file):
    done = giveway("simulate", file(week()), "--nodes=3x8", "--baseline=fifo", "--today=pooled")

    assert "warning: --today is ignored" in done.stderr


def test_the_terminal_gives_the_doubt_before_the_tables_and_no_price(file):
    said = giveway("simulate", file(week(wait=3600)), "--nodes=3x8").stdout

    assert said.index("In doubt: These jobs and nodes hardly") < said.index("Jobs finished")
    assert "mean delay would be" not in said
    assert "would save" not in said
    assert re.search(r"Cost of that idle time +\$0.00 +- ", said), "the real waits get no price"


def test_partitions_that_explain_the_real_waits_leave_no_doubt_about_them(file):
    history = file(f"{HEADER}\nx,a,0,0,1000,8\ny,a,0,1000,1000,8")

    report = whatif.simulate(history, nodes=file("node,gpus,owner\nm,8,a\nn,8,b", "nodes"))

    assert doubts_of(report) == {"short-period": ["saving"]}


def test_means_are_of_the_same_jobs_and_only_the_policy_that_strands_some_is_doubted(file):
    history = file(f"{HEADER}\nsmall,a,0,0,1000,4\nlarge,b,0,1000,1000,8")
    policies = ["default", file("teams: {b: {limit: 4}}", "strict.yaml")]

    report = whatif.simulate(history, nodes="1x8", policies=policies, sizing=False)

    changes = report["changes"]["strict"]
    assert (changes["all"]["mean_before_s"], changes["all"]["mean_after_s"]) == (0, 0)
    assert changes["by_team"]["b"]["mean_after_s"] is None
    assert [(each["kind"], each["policy"]) for each in report["doubts"]] == [
        ("jobs-unfinished", "strict")
    ]
    assert tiles_of(report) == ["8m 20s", "0", "0"]
    assert report["results"][1]["cost"]["idle_while_waiting"] is None
    assert "strict*" in whatif.to_html(report)


def test_a_replay_that_is_cut_short_claims_no_gain_and_counts_no_later_work(file):
    rows = ["low,experiment,0,1000,8", "high,critical,100,100,8", "later,standard,9000,9900,8"]
    history = file("\n".join(["job,tier,submit,duration,gpus", *rows]))

    report = json.loads(giveway("simulate", history, "--nodes=1x8", "--until=500", "--json").stdout)

    assert doubts_of(report) == {"jobs-unfinished": GAIN_AND_SIZING}
    assert report["results"][0]["redone_work_pct"] == pytest.approx(100 * 100 / 1100, abs=0.01)
    assert "never run" not in whatif.to_html(report)


def test_reality_is_not_shown_as_more_than_all_of_a_smaller_fleet(file):
    report = whatif.simulate(file(week(f"beside,b,0,0,{8 * DAY},8")), nodes="1x8")

    [actual] = (each for each in report["results"] if each["scheduler"] == "actual")
    assert doubts_of(report) == {"other-fleet": GAIN_AND_SIZING}
    assert (actual["allocated_pct"], actual["cost"]["fleet"]) == (None, None)


def test_a_cluster_that_grew_is_not_priced_at_its_largest(file, tmp_path):
    dump = Dump(tmp_path).node("a-1").pod("old", 8, "a-1")
    first = dump.save().read_text()
    second = dump.node("a-2").pod("new", 8, "a-2", age=1).save().read_text()

    report = whatif.simulate(file(first + second))

    assert doubts_of(report)["other-fleet"] == [*GAIN_AND_SIZING, "cost"]
    assert doubts_of(report)["jobs-missing"] == ["spare-gpus", "saving"]
    assert {each["cost"]["fleet"] for each in report["results"]} == {None}


def test_jobs_on_shards_are_demand_that_the_replay_lacks(file):
    times = "2025-01-01T00:00:00|2025-01-01T00:00:00|2025-01-09T00:00:00"
    rows = [f"1|COMPLETED|{times}|gres/gpu=1", f"2|COMPLETED|{times}|gres/shard=4"]

    report = whatif.simulate(
        file("\n".join(["JobID|State|Submit|Start|End|AllocTRES", *rows])), nodes="2x8"
    )

    assert doubts_of(report) == {"jobs-missing": ["spare-gpus", "saving"]}


def test_slurms_mig_slices_are_priced_only_if_they_have_a_price(file):
    nodes = file("NodeName=n[1-2] Gres=gpu:a100_1g.10gb:14", "nodes")

    assumed, stated = (
        whatif.simulate(file(week()), nodes=nodes, price=price) for price in (3, {"1g.10gb": 0.5})
    )

    assert doubts_of(assumed) == {"cards-unknown": ["cost", "saving"]}
    assert stated["smallest_fleet"]["giveway"]["yearly_saving"] == 14 * 0.5 * 8760


@pytest.mark.parametrize(
    ("more", "nodes", "ended_by", "said"),
    [
        (
            f"b,b,0,0,{8 * DAY},4",
            "2x8",
            "mean-demand",
            "tried, since one node fewer would be below",
        ),
        ("b,b,100,100,600,8", "4x8", "mean-demand", "tried 24, 16 GPUs, and stopped because one"),
        ("b,b,100,100,600,8", "4x12", "delays", "a fleet of 12 does not match today"),
        (f"b,b,{8 * DAY},{8 * DAY},60,24", "3x8", "largest-jobs", "some job would not fit"),
    ],
)
def test_sizing_says_what_it_tried_and_why_it_stopped(file, more, nodes, ended_by, said):
    report = whatif.simulate(file(week(more)), nodes=nodes)

    assert report["smallest_fleet"]["giveway"]["ended_by"] == ended_by
    assert said in report["summary"][-1]


def test_a_last_job_that_fits_no_node_is_noted_and_moves_neither_period_nor_demand(file):
    rows = [f"{day * DAY},{DAY},8" for day in range(8)]

    report = whatif.simulate(
        file("\n".join(["submit,duration,gpus", *rows, f"{9 * DAY},1,64"])), nodes="2x8"
    )

    assert re.match(r"left out 1 job .* line 10: .* needs 64 GPUs", report["notes"][0])
    assert report["history"]["period_s"] == [0, 7 * DAY]
    assert report["smallest_fleet"]["giveway"]["mean_demand"] == 8


@pytest.mark.parametrize("row", ["0,60,16,4", "0,0,24,0"], ids=["spread", "of no length"])
def test_the_nodes_that_are_suggested_hold_every_job(file, row):
    history = file(f"submit,duration,gpus,nodes\n{row}")
    with pytest.raises(whatif.InputError) as refusal:
        whatif.simulate(history)

    report = whatif.simulate(history, nodes=re.search(r"try --nodes (\w+)", str(refusal.value))[1])

    assert report["history"]["left_out"] == []


def test_a_report_that_was_saved_without_doubts_is_still_shown(file):
    report = whatif.simulate(file(week()), nodes="3x8", price=2)
    del report["doubts"], report["history"]["until_s"]

    assert tiles_of(report)[0] == "$280,320"
