"""These tests check what a report says of Slurm's own settings, and of Giveway's beside them."""

import json
import re

import pytest

from giveway import whatif
from tests.support import giveway
from tests.whatif.test_comparison import BLOCKED, HEADER, TIERS

SLURMS = ["slurm", "slurm-youngest"]
SACCT = """\
JobID|User|Account|QOS|State|Submit|Start|End|Timelimit|AllocTRES
1|ana|lab|low|COMPLETED|2026-01-05T00:00:00|2026-01-05T00:00:00|2026-01-05T01:23:20|02:00:00|gres/gpu=8,node=1
2|ben|fraud|high|COMPLETED|2026-01-05T00:16:40|2026-01-05T01:23:20|2026-01-05T01:25:00|UNLIMITED|gres/gpu=8,node=1
"""


def names(report):
    return [result["scheduler"] for result in report["results"]]


def paragraph(report, start):
    [found] = [text for text in report["summary"] if text.startswith(start)]
    return found


def test_slurms_own_history_is_told_what_its_settings_would_gain(file):
    report = whatif.simulate(file(SACCT), nodes="1x8", tier_of=TIERS)

    assert names(report) == ["giveway", "actual", "priority", "pooled", "fifo", *SLURMS]
    assert report["slurm"]["baseline"] == "slurm"
    steps = [report["slurm"][key]["all"] for key in ("from_today", "to_policy")]
    # The other job is done after 100 s. Slurm keeps the victim out for 121, and then until a pass.
    assert [(each["mean_before_s"], each["mean_after_s"]) for each in steps] == [
        (2000, 610),
        (610, 595),
    ]
    settings = paragraph(report, "Slurm alone")
    assert "would shorten the mean delay" in settings
    assert "Worse off on average: the experiment tier, team lab." in settings
    assert "about the same mean delay" in paragraph(report, "Giveway's own scheduler")
    assert any("no time limit for 1 job" in each for each in report["assumptions"])
    page = whatif.to_html(json.loads(json.dumps(report)))
    assert 'id="slurm"' in page
    assert re.search(r">about the same\s*</", page)


def test_it_is_replayed_for_other_histories_only_on_request(file):
    for history, wish in ((BLOCKED, None), (SACCT, False)):
        report = whatif.simulate(file(history), nodes="1x8", compare_slurm=wish)
        assert "slurm" not in [*report, *names(report)]
        assert 'id="slurm"' not in whatif.to_html(report)

    done = giveway("simulate", file(BLOCKED), "--nodes", "1x8", "--compare-slurm", "--no-sizing")

    assert "Slurm alone" in done.stdout
    assert "slurm-youngest" not in done.stdout, "nothing is preempted"
    assert "would hardly change the mean delay" in " ".join(done.stdout.split())


def test_it_says_so_when_giveway_does_worse_or_better(file):
    def verdict(rows, policy):
        history = file(f"job,tier,submit,duration,gpus\n{rows}", "jobs.csv")
        policies = file(policy, "policy.yaml")
        report = whatif.simulate(history, nodes="1x8", policies=policies, today="slurm")
        assert report["slurm"]["from_today"] is None
        assert 'id="slurm"' in whatif.to_html(report)
        return paragraph(report, "Giveway's own scheduler")

    # Slurm preempts at once, and Giveway lets a new run go on for min_runtime.
    early = "a,experiment,0,9000,8\nb,standard,10,100,8"
    worse = verdict(early, "preemption: {min_runtime: 1h}")
    assert "a longer mean delay" in worse
    assert "Better off under Slurm, on average: the standard tier" in worse
    late = "a,experiment,0,9000,8\nb,standard,8900,100,8"
    better = verdict(late, "{}")
    assert "a shorter mean delay" in better
    assert "Slurm may do much better with time limits" in better


def test_giveway_is_compared_with_the_better_order_of_victims(file):
    rows = "old,experiment,0,9000,4\nnew,experiment,5000,9000,4\nurgent,critical,5100,200,4"
    history = file(f"job,tier,submit,duration,gpus\n{rows}")

    report = whatif.simulate(history, nodes="1x8", compare_slurm=True)

    means = {result["scheduler"]: result["delay_s"]["mean"] for result in report["results"]}
    assert means["slurm"] - means["slurm-youngest"] == pytest.approx(5000 / 3, abs=0.1)
    assert report["slurm"]["to_policy"]["all"]["mean_before_s"] == means["slurm-youngest"]
    assert "preempt_youngest_first" in paragraph(report, "Slurm alone")


def test_no_gain_is_stated_if_it_is_in_doubt(file):
    unexplained = f"{HEADER}\na,lab,low,0,9000,100,1\nb,lab,low,10,9000,100,1"

    report = whatif.simulate(file(unexplained), nodes="1x8", compare_slurm=True)

    assert not any("Slurm" in text for text in report["summary"])
    assert 'id="slurm"' not in whatif.to_html(report)


def test_a_policy_may_still_be_named_slurm(file):
    arguments = {"nodes": "1x8", "policies": ["default", file("{}", "slurm.yaml")]}

    report = whatif.simulate(file(SACCT), today="slurm", **arguments)

    assert names(report) == ["default", "slurm", "actual", "priority", "pooled", "fifo"]
    assert "slurm" not in report
    assert any("replay of slurm: Giveway, with" in each for each in report["assumptions"])
    assert any("rename its file" in note for note in report["notes"])
    with pytest.raises(whatif.InputError, match="rename its file"):
        whatif.simulate(file(SACCT), compare_slurm=True, **arguments)
