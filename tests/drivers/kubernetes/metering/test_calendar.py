"""On a real cluster and PostgreSQL, deadlines and reservations reach reports, and waits `why`."""

import contextlib
import json

import pytest
import sqlalchemy as sa

from giveway._store.ledger import tables
from giveway._store.ledger.connection import Ledger
from tests.drivers.kubernetes.harness.dates import from_now, iso
from tests.drivers.kubernetes.harness.manifests import gang, job
from tests.drivers.kubernetes.metering.test_idle import total
from tests.store.ledger.past_waits import write_past_waits
from tests.support import eventually

HOUR = 3600


def due(seconds, **others):
    keys = {"deadline": iso(from_now(seconds)), "time-limit": "1h", **others}
    return {f"giveway.dev/{name}": value for name, value in keys.items()}


def runs_in(address):
    with contextlib.closing(Ledger(address)) as ledger, ledger.reading() as connection:
        return {
            run.job.rpartition("/")[2]: run for run in connection.execute(sa.select(tables.runs))
        }


@pytest.mark.slow
def test_deadlines_and_reserved_hours_count_once_whoever_leads(cluster, postgres, slack):
    address = postgres.new_database()
    flags = f"--database={address}", f"--webhook={slack.url}"
    cluster.add_nodes(1).serve(*flags)
    far = due(5 * HOUR)
    ranks = [cluster.submit(f"rank{n}", labels=gang("g", 2), annotations=far) for n in (0, 1)]
    failed, unseen = (cluster.submit(name, annotations=far).runs() for name in ("failed", "unseen"))
    cluster.submit(
        "urgent", 1, "experiment", annotations=due(HOUR // 2, escalate="standard")
    ).runs()
    cluster.submit("never", 8, "experiment", annotations=due(2))
    for pod in ranks:
        pod.runs()
    for pod in ranks:
        pod.ends()
    failed.ends("Failed")
    lab = {"team": "class", "gpus": 2, "start": iso(from_now(5)), "duration": "4s"}
    cluster.set_policy({"class": {}}, reservations={"lab": lab})

    slack.hears("is promoted to tier standard")
    slack.hears("has missed its deadline")
    reserved = pytest.approx(8 / HOUR, abs=1e-6)
    eventually(lambda: total(cluster, flags[0]).get("unused_reserved_hours") == reserved)
    cluster.schedulers[0].kill()
    ended = {"terminated": {"exitCode": 0, "finishedAt": iso(from_now(-1))}}
    container = {"name": "main", "state": ended, "ready": False, "restartCount": 0}
    status = {
        "phase": "Succeeded",
        "containerStatuses": [container | {"image": "i", "imageID": ""}],
    }
    cluster.api.patch(f"{unseen.path}/status", {"status": status})
    cluster.restart(*flags).stop()

    found = total(cluster, flags[0])
    urgent = runs_in(address)["urgent"]
    assert (found["deadlines_met"], found["deadlines_missed"]) == (2, 1)
    assert found["reserved_hours"] == reserved
    assert (urgent.earlier_tier, urgent.tier, urgent.time_limit) == ("experiment", "standard", HOUR)
    assert urgent.deadline - urgent.submitted_at == pytest.approx(HOUR / 2, abs=30)
    assert sum("has missed its deadline" in line for line in slack.lines) == 1


@pytest.mark.slow
def test_why_goes_by_like_jobs(cluster, postgres):
    address = postgres.new_database()
    cluster.add_nodes(1).set_policy({"a": {}}).serve(f"--database={address}")
    cluster.submit("wall", 8, "standard").runs()
    eventually(lambda: total(cluster, f"--database={address}").get("runs"))
    with contextlib.closing(Ledger(address)) as ledger:
        write_past_waits(ledger, runs_in(address)["wall"].source, team="a")

    pod = cluster.submit("waits", 1, "standard", annotations=due(2 * HOUR))

    def outlook():
        return json.loads(cluster.giveway("why", "--kubernetes", "--json", pod.id))["outlook"]

    found = eventually(outlook)
    assert (found["like_jobs"]["within"], found["deadline"]["verdict"]) == (2 * HOUR, "in-danger")
    assert "Of 30 recent jobs of its team" in cluster.giveway("why", "--kubernetes", pod.id)


@pytest.mark.parametrize("mode", ["NonIndexed", pytest.param("Indexed", marks=pytest.mark.slow)])
def test_job_meets_its_deadline_once_with_its_last_completion(cluster, postgres, mode):
    flag = f"--database={postgres.new_database()}"
    cluster.add_nodes(1).serve(flag)
    for name in ("partly", "wholly"):
        body = job(name, 2, labels={"app": name}, annotations=due(5 * HOUR))
        body["spec"]["completionMode"] = mode
        cluster.create("jobs", body)
    partly, wholly = ([pod.runs() for pod in cluster.pods(2, app=n)] for n in ("partly", "wholly"))

    for pod in (partly[0], *wholly):
        pod.ends()

    cluster.settle()
    cluster.schedulers[0].stop()
    assert total(cluster, flag)["deadlines_met"] == 1
