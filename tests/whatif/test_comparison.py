"""These tests check the comparison of schedulers, the smallest fleet and the web page."""

import json

import pytest

from giveway import whatif
from giveway.whatif import _comparison as comparison
from tests.drivers.replay.test_command import EXAMPLES
from tests.support import giveway
from tests.web.checks import check_page
from tests.web.test_audit_page import MARKUP

HEADER = "job,team,qos,submit,start,duration,gpus"
BLOCKED = f"{HEADER}\nsweep,lab,low,0,0,5000,8\nretrain,fraud,high,1000,5000,100,8"
TIERS = {"high": "critical", "low": "experiment"}


def test_who_gains_and_who_loses_against_what_really_happened(file):
    report = whatif.simulate(file(BLOCKED), nodes="1x8", tier_of=TIERS)

    changes = report["changes"]["giveway"]
    means = {
        team: (c["mean_before_s"], c["mean_after_s"]) for team, c in changes["by_team"].items()
    }
    assert means == {"fraud": (4000, 30), "lab": (0, 1160)}
    assert [(each["job"], each["after_s"]) for each in changes["worst"]] == [("sweep", 1160)]
    assert "Worse off on average: the experiment tier, team lab." in report["summary"][1]
    assert "2 never (assumed, since the history does not say)" in report["assumptions"][1]


def test_checkpoints_can_be_varied_and_policies_set_side_by_side(file):
    policies = ["default", file("teams: {fraud: {limit: 4}}", "strict.yaml")]

    report = whatif.simulate(
        file(BLOCKED), nodes="1x8", tier_of=TIERS, policies=policies, checkpoints={"on-notice": 100}
    )

    names = [each["scheduler"] for each in report["results"]]
    assert names == ["default", "strict", "actual", "priority", "pooled", "fifo"]
    assert report["changes"]["default"]["by_team"]["lab"]["mean_after_s"] == 160
    assert report["changes"]["strict"]["by_team"]["fraud"]["stranded"] == 1
    assert "Under strict, 1 job would not finish" in report["summary"][0]
    assert report["smallest_fleet"]["strict"]["result"] is None


@pytest.mark.parametrize(("really_waited", "nodes"), [(0, 4), (1000, 2), (3000, 1)])
def test_the_smallest_fleet_is_the_least_that_waits_no_longer(file, really_waited, nodes):
    rows = [f"j{n},a,,0,{really_waited},1000,8" for n in range(4)]

    report = whatif.simulate(file("\n".join([HEADER, *rows])), nodes="10x8", price=2)

    smallest = report["smallest_fleet"]["giveway"]
    assert (smallest["result"]["gpus"], smallest["spare_nodes"]) == (8 * nodes, 10 - nodes)
    assert all(each["matches"] == (each["gpus"] >= 8 * nodes) for each in smallest["tried"])
    assert ("hardly explain the real waits" in str(report["summary"])) == bool(really_waited)


def test_no_fleet_is_smaller_than_the_mean_demand_and_pooling_gets_its_credit(file):
    jobs = (f"{'a' if n % 4 else 'b'},{n * 3600},25200,8" for n in range(100))
    nodes = (f"n{n},8,{'AB'[n % 2]}" for n in range(8))
    history = file("\n".join(["team,submit,duration,gpus", *jobs]))

    report = whatif.simulate(history, nodes=file("\n".join(["node,gpus,owner", *nodes]), "nodes"))

    assert (report["today"], report["smallest_fleet"]["giveway"]["result"]["gpus"]) == (
        "partitioned",
        56,
    )
    assert "You do not need Giveway for that saving" in report["summary"][-1]
    assert "team a is taken to be A." in report["notes"]


def test_a_long_history_is_sized_only_on_request_and_says_so(file, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_JOBS_SIZED_BY_DEFAULT", 1)

    unasked, asked = (whatif.simulate(file(BLOCKED), nodes="2x8", sizing=s) for s in (None, True))

    assert (unasked["smallest_fleet"], "add --sizing" in unasked["summary"][-1]) == ({}, True)
    assert asked["smallest_fleet"]["giveway"]["spare_gpus"] == 8


def test_owners_do_not_stand_for_today_if_a_job_could_not_run_so(file):
    nodes = file("node,gpus,owner\nx,8,a\ny,8,b", "nodes")

    assert (
        whatif.simulate(file("team,submit,duration,gpus\na,0,9,16"), nodes=nodes)["today"]
        == "pooled"
    )


@pytest.mark.parametrize(
    "wrong",
    [{"checkpoints": "on-notice"}, {"price": "2.5"}, {"price": -1}, {"tiers": {"critical": 0.1}}],
)
def test_the_api_refuses_a_wrong_argument_by_name(file, wrong):
    with pytest.raises(whatif.InputError, match=next(iter(wrong))):
        whatif.simulate(file(BLOCKED), nodes="1x8", **wrong)


def test_the_model_that_is_not_needed_goes_first_at_its_own_price(file):
    rows = [f"0,0,7d,8,{model}" for model in ("H100", "H100", "H100", "T4")]
    history = file("\n".join(["submit,start,duration,gpus,gpu_model", *rows]))

    report = whatif.simulate(history, nodes="3x8:H100,4x8:T4", price={"H100": 4, "T4": 0.5})

    smallest = report["smallest_fleet"]["giveway"]
    assert (smallest["spare_by_model"], smallest["yearly_saving"]) == ({"T4": 24}, 24 * 0.5 * 8760)


def test_the_command_and_the_api_give_one_answer_and_the_page_shows_it(file, tmp_path, page):
    quoted = '"' + MARKUP.replace('"', '""') + '"'
    history = file((EXAMPLES / "jobs.csv").read_text().replace(",search,", f",{quoted},"))
    html = tmp_path / "report.html"

    done = giveway("simulate", history, "--nodes=8x8", "--price=3", "--json", "--html", html)

    report = whatif.simulate(history, nodes="8x8", price=3)
    assert json.loads(done.stdout) == report
    assert html.read_text() == whatif.to_html(report)
    asked = []
    page.on("request", asked.append)
    page.goto(html.as_uri())
    cost = report["results"][0]["cost"]
    lost = cost["idle_while_waiting"] + cost["redone"]
    assert f"would cost ${lost:,.0f} in this period" in page.locator("h1").inner_text()
    assert page.locator("#summary p").all_inner_texts() == report["summary"]
    assert page.locator("#assumptions li").all_inner_texts() == report["assumptions"]
    assert MARKUP in page.locator(".who td.name").all_inner_texts()
    assert "experiment" in page.locator(".who .loses td.name").all_inner_texts()
    assert (len(asked), page.locator("script").count()) == (1, 1)
    assert page.locator("canvas").count() == 2
    check_page(page, "whatif")

    reader = page.context.browser.new_page(java_script_enabled=False)
    reader.goto(html.as_uri())
    held = reader.locator("#time table").first.locator("td:nth-child(2)").all_text_contents()
    assert list(map(float, held)) == pytest.approx(report["results"][0]["gpus_held"], abs=0.01)


def test_the_manuals_python_runs(tmp_path, monkeypatch, capsys):
    manual = (EXAMPLES.parent / "docs/evaluating/what-if.md").read_text()
    (tmp_path / "giveway-examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    exec(manual.partition("```python")[2].partition("```")[0], {})

    assert "Under suggested the mean delay" in capsys.readouterr().out
    assert "Who gains and who loses under default" in (tmp_path / "report.html").read_text()
