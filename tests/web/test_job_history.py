"""How the ledger's runs become a job's attempts, and how a costly value is shared."""

import asyncio
import threading

import pytest
from msgspec.structs import replace

from benchmarks.dashboard import Fleet
from giveway._model.reasons import Preempted, PreemptionReason, Reclaimed, Resized
from giveway._policy.schema import Policy
from giveway._service.job_source import ListedJob
from giveway._store.ledger.job_history import PastRun
from giveway._store.ledger.rows import Ending
from giveway._web.jobs import catalogue, story
from giveway._web.jobs.attempts import attempts_in, preemptor_in, with_replaced_pods
from giveway._web.jobs.commands import commands_for
from giveway._web.jobs.listing import Listing, Search
from giveway._web.jobs.paced import Paced
from giveway._web.jobs.routes import JobRoutes

_BLANK = PastRun._make([None] * len(PastRun._fields))._replace(
    key="", gpus={"H100": 4000}, submitted_at=0
)


def run(job, attempt, started_at, ended_at=None, ending=None, reason=None):
    times = {"started_at": started_at, "ended_at": ended_at}
    return _BLANK._replace(job=job, attempt=attempt, ending=ending, reason=reason, **times)


@pytest.mark.parametrize("job_id", ["7.2", "team/job/train-1"])
def test_the_preemptor_is_found_in_each_wording(job_id):
    reasons = [Resized(job_id), *(Preempted(job_id, cause, "pdb") for cause in PreemptionReason)]

    assert {preemptor_in(reason.describe(0)) for reason in reasons} == {job_id}
    assert [preemptor_in(each.describe(0)) for each in (Resized(), Reclaimed(1))] == [None, None]


def test_a_gangs_pods_are_one_attempt_which_fails_if_any_does():
    done, failed = ("exited", "it exited with code 0"), ("exited", "it exited with code 1")
    runs = [run("g", 1, 0, 5, "preempted"), run("g", 1, 1, 6, "preempted")]
    runs += [run("g", 2, 10, 20, *failed), run("g", 2, 10, 21, *done), run("g", 2, 30, 31, *done)]

    assert [(each.gpus, each.ends_at, each.state) for each in attempts_in(runs)] == [
        (8000, 6, "preempted"), (8000, 21, "failed"), (4000, 31, "done")
    ]  # fmt: skip


def test_a_pods_attempts_include_those_it_replaced_but_not_its_siblings():
    first, sibling, second = run("a", 1, 0, 5, "preempted"), run("b", 1, 0), run("c", 2, 9)

    def pods_in_story_of(own, kin, attempts_made=0):
        attempts = with_replaced_pods(attempts_in(own), attempts_in(kin), attempts_made)
        return "".join(each.first.job for each in attempts)

    assert pods_in_story_of([second], [first, second]) == "ac"
    assert pods_in_story_of([first], [first, second]) == "ac"
    assert pods_in_story_of([], [first], attempts_made=1) == "a"
    assert pods_in_story_of([], [first]) == ""
    assert pods_in_story_of([sibling], [first, sibling, second]) == "b"


def test_many_readers_share_one_making_and_none_waits_for_a_slow_one():
    async def read():
        may_finish = asyncio.Event()
        made = []

        async def make():
            made.append(len(made))
            await may_finish.wait()
            return "value"

        paced = Paced(make, times=10**9, longest_pause=10**6)
        assert await asyncio.gather(*(paced.get(0) for _ in range(20))) == [None] * 20
        may_finish.set()
        assert [await paced.get_surely(0), await paced.get(0), made] == ["value", "value", [0]]
        paced.close()

    asyncio.run(read())


def test_a_long_list_is_shown_before_its_places_are_worked_out(tmp_path):
    async def read():
        fleet = Fleet(nodes=1, jobs=2100, folder=tmp_path)
        await fleet.monitoring.ledger_writer.write(everything=True)
        routes = JobRoutes(fleet.monitoring)
        first = await routes.page({})
        assert asyncio.all_tasks() == {asyncio.current_task()}
        while not (whole := await routes.page({"state": "waiting"}))["is_whole"]:
            await asyncio.sleep(0.01)
        routes.close()
        return first, whole

    first, whole = asyncio.run(read())

    assert not first["is_whole"]
    assert first["counts"]["waiting"] + first["counts"]["running"] == 2100
    assert [row["outlook"]["place"] for row in whole["rows"]] == list(range(1, 51))


async def renewed(routes, part, **query):
    """Have one part of the list read again, with the others as they are, and return a page."""
    await getattr(routes._catalogue, part)._renew()
    return await routes.page(query)


@pytest.mark.parametrize("jobs", [20, 2100], ids=["short", "long"])
def test_a_job_stays_in_the_list_as_it_fails_whatever_the_ledger_has(tmp_path, monkeypatch, jobs):
    async def watch():
        fleet = Fleet(nodes=1, jobs=jobs, folder=tmp_path)
        writer = fleet.monitoring.ledger_writer
        routes = JobRoutes(fleet.monitoring)

        def fail_a_job():
            job_id = next(iter(fleet.running))
            fleet.replace_a_job(Ending("exited", "it exited with code 1"))
            return job_id

        async def failed_after_reading(*parts):
            for part in parts:
                page = await renewed(routes, part, state="failed")
            assert page["problem"] is None
            return [row["id"] for row in page["rows"]]

        earlier = fail_a_job()
        writer.meter.latest_endings.clear()  # It ended under another server.
        await writer.write(everything=True)
        assert await failed_after_reading("_ended") == [earlier]

        latest = fail_a_job()
        assert await failed_after_reading("_current") == [latest, earlier]
        assert await failed_after_reading("_ended", "_current") == [latest, earlier]
        await writer.write(everything=False)
        assert await failed_after_reading("_ended", "_current") == [latest, earlier]

        monkeypatch.setattr(catalogue, "_LEDGER_ANSWERS_WITHIN", 0.01)
        may_go_on = threading.Event()
        busy = asyncio.create_task(writer.ask(lambda ledger: may_go_on.wait()))
        await asyncio.sleep(0)
        last = fail_a_job()
        assert await failed_after_reading("_ended", "_current") == [last, latest, earlier]
        assert (await routes.one({"id": earlier}))["is_ledger_slow"]
        monkeypatch.setattr(catalogue, "_SLOW_LEDGER_TOLD_AFTER", 0)
        still_slow = await renewed(routes, "_ended", state="failed")
        assert (len(still_slow["rows"]), "slow to answer" in still_slow["problem"]) == (3, True)
        may_go_on.set()
        await busy
        monkeypatch.undo()
        assert await failed_after_reading("_ended") == [last, latest, earlier]
        routes.close()
        writer.close()

    asyncio.run(watch())


def test_a_job_that_began_and_ended_between_two_polls_is_listed_once(tmp_path):
    fleet = Fleet(nodes=1, jobs=20, folder=tmp_path)
    fleet.replace_a_job()
    fleet.monitoring.ledger_writer.close()
    meter = fleet.monitoring.ledger_writer.meter
    _, (run, at, done) = meter.latest_endings.popitem()
    long_ago = replace(run, key="old 1", job="old"), at - 86400, done

    for _ in range(2):
        meter.recalled([(run, at, done), long_ago])

    [job] = catalogue._ended_since(0, list(meter.latest_endings.values()))
    assert (job.id, job.state, job.gpus) == (run.job, "done", run.gpus["H100"])


def test_a_sweep_that_failed_ended_with_its_last_task_and_offers_to_rerun_the_failed():
    tasks = [
        ListedJob(f"4.{number}", state, "ann", "a", "standard", 1000, 0, ended_at, sweep="4")
        for number, (state, ended_at) in enumerate([("failed", 5), ("done", 40)])
    ]
    [fold] = Listing(tasks, {}, Policy()).find(Search()).entries

    details = story._as_one_job(fold, None)

    assert (details.job.state, details.job.since) == ("failed", 40)
    assert "giveway rerun 4 --failed" in [each["command"] for each in commands_for(details, "")]


def test_a_gang_that_has_just_ended_is_judged_by_all_its_pods(tmp_path):
    fleet = Fleet(nodes=1, jobs=20, folder=tmp_path)
    fleet.replace_a_job()
    fleet.monitoring.ledger_writer.close()
    [(pod, at, done)] = fleet.monitoring.ledger_writer.meter.latest_endings.values()
    endings = [(pod, at, Ending("exited", "it exited with code 1")), (pod, at + 600, done)]

    [gang] = catalogue._ended_since(at + 300, endings)

    assert (gang.state, gang.gpus) == ("failed", 2 * pod.gpus["H100"])
    assert catalogue._ended_since(at + 601, endings) == []
