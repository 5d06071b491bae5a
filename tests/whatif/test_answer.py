"""The page's headline says only what the report can stand behind."""

import pytest

from giveway import whatif
from giveway.whatif._answer import headline
from tests.drivers.replay.test_command import EXAMPLES
from tests.web.checks import check_page

HEADER = "job,team,qos,submit,start,duration,gpus"
TIERS = {"high": "critical", "low": "experiment"}


def test_a_policy_that_is_worse_is_not_called_a_gain(file):
    history = f"{HEADER}\nsweep,lab,low,0,0,5000,8\nretrain,fraud,high,4900,5000,100,8"

    report = whatif.simulate(file(history), nodes="1x8", tier_of=TIERS)

    assert headline(report).startswith("Giveway would raise the mean delay from 50s to ")


def test_a_saving_is_the_headline_and_its_price_is_shown():
    report = whatif.simulate(EXAMPLES / "jobs.csv", nodes=EXAMPLES / "nodes.csv", price=0.526)

    smallest = report["smallest_fleet"]["giveway"]
    saving = smallest["spare_gpus"] * 0.526 * 8760
    assert headline(report).endswith(
        f"fewer and save ${saving:,.0f} a year. You do not need Giveway for that saving: "
        f"one plain queue could spare {smallest['spare_when_pooled']}."
    )
    smallest["spare_when_pooled"] = 1
    assert headline(report).endswith("a year. One plain queue could spare 1 of them.")
    assert "at $0.526 a GPU-hour" in whatif.to_html(report)


@pytest.mark.slow
def test_a_gain_that_is_in_doubt_gets_no_headline(file):
    policy = file("teams: {research: {limit: 4}}", "policy.yaml")

    report = whatif.simulate(EXAMPLES / "jobs.csv", nodes="8x8", policies=policy, sizing=False)

    assert headline(report) == "What Giveway would change cannot be told from this replay."
    page = whatif.to_html(report)
    assert page.index('id="doubts"') < page.index('id="about"')


@pytest.mark.slow
def test_many_policies_with_long_names_and_many_teams_lose_no_column_or_row(file, tmp_path, page):
    jobs = [
        f"job-{n},team-{n % 30},{list(TIERS)[n % 2]},{n * 300},9000,{1 + n % 8}" for n in range(60)
    ]
    history = file("\n".join(["job,team,qos,submit,duration,gpus", *jobs]))
    names = [f"a_policy_with_a_very_long_name_{number}" for number in range(5)]
    policies = [file("preemption: {save_time: 1m}", f"{name}.yaml") for name in names]
    report = whatif.simulate(
        history, nodes="8x8", policies=policies, tier_of=TIERS, sizing=False, compare_slurm=True
    )
    (tmp_path / "page.html").write_text(whatif.to_html(report))

    page.goto((tmp_path / "page.html").as_uri())

    assert page.locator("#schedulers th.number").count() == len(report["results"]) > 6
    check_page(page, "whatif-many")
