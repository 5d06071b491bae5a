"""A cluster's dashboard lists its jobs and tells their stories, from a ledger in PostgreSQL."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from tests.drivers.kubernetes.harness.manifests import gang, job
from tests.web.viewer import Viewer, commands_in

expect.set_options(timeout=120_000)


@pytest.mark.slow
def test_a_jobs_page_follows_it_from_pod_to_pod_and_through_a_restart(cluster, postgres, page):
    database = f"--database={postgres.new_database()}"
    cluster.add_nodes(1).serve(database)
    body = job("train", gpus=8, tier="experiment")
    body["spec"]["template"]["spec"]["containers"][0] |= {
        "command": ["train", "--key=hush"],
        "env": [{"name": "KEY", "value": "hush"}],
    }
    cluster.create("jobs", body)
    [first] = cluster.pods(1)
    first.runs()
    team = cluster.namespace()
    urgent = cluster.submit("urgent", 8, "critical").runs()
    [second] = cluster.pods(1, **{"job-name": "train"})
    cluster.submit("lonely", 1, labels=gang("pair", 2))
    link = cluster.dashboard_link()
    viewer = Viewer(link)

    rows = viewer.rows_when(
        lambda rows: len(rows) == 4 and rows[f"{team}/{second.name}"]["outlook"]
    )
    assert {key.partition("/")[2]: row["state"] for key, row in rows.items()} == {
        second.name: "waiting", "gang/pair": "waiting", "urgent": "running", first.name: "preempted"
    }  # fmt: skip
    assert "2" in rows[f"{team}/gang/pair"]["reason"]
    stories = [viewer.json("/job.json", id=key) for key in rows]
    assert (
        "hush" not in f"{rows} {stories} {viewer.get('/scene.json')} {viewer.get('/history.json')}"
    )
    for story in stories[:3]:
        cluster.giveway(*shlex.split(commands_in(story)[0])[1:])

    page.goto(f"{link}#jobs?state=waiting&q=train")
    page.locator("#jobs tbody a").click()
    attempts = page.locator("#job-attempts")
    expect(attempts).to_contain_text(f"Attempt 1, as {team}/{first.name}")
    expect(attempts).to_contain_text(
        re.compile(rf"way to job {team}/urgent \(.*team {team}, critical\)")
    )
    expect(page.locator("#job-commands")).to_contain_text(
        f"giveway cancel --kubernetes {team}/train"
    )

    cluster.restart(database)
    urgent.ends()
    expect(attempts).to_contain_text("Attempt 2")
    ended = viewer.rows_when(lambda rows: rows, state="done")[f"{team}/urgent"]

    # A later pod of the same name is another job, and the first keeps its page.
    urgent.delete()
    cluster.submit("urgent", 1, "experiment")
    viewer.story_when(ended["id"], lambda story: story["job"]["state"] == "waiting")
    old = viewer.json("/job.json", id=ended["id"], submitted=int(ended["submitted"]))
    assert (old["job"]["state"], len(old["attempts"])) == ("done", 1)


@pytest.mark.slow
def test_a_sweeps_tasks_stay_folded_once_they_have_ended(cluster):
    cluster.add_nodes(1).serve()
    tasks = [
        cluster.submit(
            f"t{n}", 8, labels={"giveway.dev/sweep": "rates", "giveway.dev/task": str(n)}
        )
        for n in (1, 2, 3)
    ]
    tasks[0].runs().ends("Failed")
    tasks[1].runs()
    sweep = f"{cluster.namespace()}/rates"
    counts = {"waiting": 1, "running": 1, "ended": 1}

    viewer = Viewer(cluster.dashboard_link())

    viewer.rows_when(lambda rows: [*rows] == [sweep] and rows[sweep]["tasks"] == counts)
    assert f"giveway cancel --kubernetes {sweep}" in commands_in(viewer.json("/job.json", id=sweep))
