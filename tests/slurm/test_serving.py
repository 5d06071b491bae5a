"""`giveway serve --slurm` follows a real Slurm, with few rights and through faults."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import time
import urllib.request

import pytest
from playwright.sync_api import expect

from giveway._slurm import marks
from giveway._store.ledger import series
from giveway._store.ledger.connection import Ledger
from tests.drivers.slurm.site import runs_in
from tests.slurm import training
from tests.slurm.cluster import PREEMPTING, SlurmCluster
from tests.slurm.login import Login
from tests.slurm.serving import POLICY, Site
from tests.support import assert_refused, eventually, free_port
from tests.web.checks import check_page
from tests.web.viewer import Viewer, commands_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm-serving")]

OPERATOR, OWNER, STRANGER = "daemon", "nobody", "bin"


@pytest.fixture(scope="module")
def slurm():
    with SlurmCluster(settings=PREEMPTING | {"MessageTimeout": 3}) as slurm:
        training.add_qos(slurm)
        slurm.run("sacctmgr", "-i", "add", "account", "vision")
        slurm.run("sacctmgr", "-i", "add", "user", f"{OWNER},{STRANGER}", "account=vision")
        slurm.run(
            "sacctmgr", "-i", "add", "user", OPERATOR, "account=vision", "AdminLevel=Operator"
        )
        eventually(lambda: "=Operator" in slurm.run("scontrol", "show", "assoc_mgr", "flags=users"))
        yield slurm


@pytest.fixture
def site(slurm):
    with Site(slurm) as site:
        yield site
    slurm.cancel_all()


def running(slurm, *options, **more):
    job = slurm.submit("--gpus=1", "-wn1", *options, user=OWNER, **more)
    slurm.wait_for(job, "RUNNING")
    return job


def test_the_dashboard_has_each_job_and_outlives_a_restart(site, slurm, page):
    slurm.run("sacctmgr", "-i", "add", "qos", "low")
    slurm.run("sacctmgr", "-i", "add", "qos", "high", "Preempt=low", "Priority=10")
    eventually(lambda: "QOS=high" in slurm.run("scontrol", "show", "assoc_mgr", "flags=qos"))
    whole_node = ("--gpus=2", "-wn1", "--time=60")
    victim = slurm.submit(*whole_node, "--qos=low", "--job-name=<b>low", user=OWNER)
    slurm.wait_for(victim, "RUNNING")
    server = site.serve(policy="{}")
    link = server.status()["dashboard"]
    urgent = slurm.run("sbatch", "--parsable", *whole_node, "--qos=high", "--wrap=sleep 600 #hush")
    slurm.wait_for(urgent.strip(), "RUNNING")
    sweep = slurm.submit(*whole_node, "--array=1-9%2", user=OWNER)
    viewer = Viewer(link)

    rows = viewer.rows_when(lambda rows: rows.get(sweep, {}).get("outlook"), open=sweep)
    assert rows[sweep]["tasks"] == {"waiting": 9}
    stories = [viewer.json("/job.json", id=job_id) for job_id in rows]
    assert "hush" not in json.dumps([rows, stories, viewer.get("/scene.json")])
    for story in stories:
        assert site.giveway(*shlex.split(commands_in(story)[0])[1:]).returncode == 0
    page.goto(f"{link}#job?id={victim}")
    expect(page.locator("#job-attempts")).to_contain_text("Slurm preempted it", timeout=120_000)
    expect(page.locator("#job-now")).to_contain_text(f"Job {victim} <b>low")

    server.stop()
    slurm.run("scancel", victim)
    site.serve(policy="{}")
    expect(page.locator("#job-now")).to_contain_text("cancelled", timeout=120_000)


def test_an_operator_reclaims_a_training_twice_and_an_owner_snoozes(site, slurm, slack):
    kept = running(slurm, "--comment=my 'text'")
    assert site.giveway("snooze", kept, "1h", user=OWNER).returncode == 0
    assert_refused(site.giveway("snooze", kept, "0", user=STRANGER), "its owner", exit_code=77)
    job = training.submit(slurm, "-wn2", "--gpus=1")
    job.trains()
    flags = [f"--webhook={slack.url}", f"--publish={site.published}"]
    server = site.serve(*flags, policy=POLICY % ("1s", "10m"), user=OPERATOR)

    server.says("only root and SlurmUser may write to a job's output")
    assert f"To keep it: giveway snooze --slurm {job.id}" in slack.hears("may be stopped")
    job.prints("0 saved")
    job.is_requeued()
    job.trains(attempt=2)
    server.says("has been cancelled, since it was requeued at its last notice")
    assert job.output().count("0 saved") == 2
    assert job.ends("CANCELLED").restarts == 2
    eventually(lambda: [r.ending for r in runs_in(server.ledger)].count("reclaimed") == 2)

    assert "it is snoozed for" in site.giveway("why", kept, user=OWNER).stdout
    assert slurm.job(kept).comment.startswith("my 'text' giveway-snooze=")
    server.stop()
    assert site.giveway("snooze", kept, "0", user=OWNER).returncode == 0
    assert slurm.job(kept).comment == "my 'text'"


def test_the_timeline_has_slurms_estimates_and_reservations(site, slurm):
    first = slurm.submit("--gpus=4", "--time=60", user=OWNER)
    slurm.wait_for(first, "RUNNING")
    slurm.submit("--gpus=3", "--time=120", user=OWNER)
    create = ["scontrol", "create", "reservation", "StartTime=now+4hours", "Duration=60"]
    slurm.run(*create, "ReservationName=fans", "Nodes=n2", "Users=root", "Flags=MAINT")
    slurm.run(*create, "ReservationName=class", "Nodes=n1", "Accounts=vision")
    for name in ("fans", "class"):
        site.callback(slurm.run, "scontrol", "delete", f"ReservationName={name}")
    viewer = Viewer(site.serve(policy="{}").status()["dashboard"])

    found = viewer.timeline_when(lambda timeline: timeline["estimated"])

    [run] = [each for each in found["lanes"]["runs"] if each["job"] == first]
    assert (run["to"] - run["from"], run["parts"]) == (3600, [[0, 4]])
    assert sum(filter(None, found["estimated"])) * 900 == pytest.approx(3 * 7200, abs=30)
    periods = {each["name"]: (each["team"], each["gpus"]) for each in found["periods"]}
    assert periods == {"fans": (None, 2), "class": ("vision", 2)}


def test_the_timeline_keeps_a_reservation_that_slurm_has_forgotten(site, slurm):
    server = site.serve(policy="{}")
    viewer = Viewer(server.status()["dashboard"])
    viewer.timeline_when(bool)  # The ledger is open.
    words = ["ReservationName=past", "StartTime=now", "Duration=60", "Nodes=n2", "Users=root"]
    slurm.run("scontrol", "create", "reservation", *words, "Flags=MAINT")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(slurm.run, "scontrol", "delete", "ReservationName=past")
        ledger = cleanup.enter_context(contextlib.closing(Ledger(str(server.ledger))))
        eventually(lambda: series.periods_between(ledger, "slurm test", 0, time.time()))

    found = viewer.timeline_when(lambda of: any(p["to"] < time.time() for p in of["periods"]))

    [period] = found["periods"]
    assert (period["name"], period["team"], period["gpus"]) == ("past", None, 2)
    assert found["lanes"]["booked"] == [[[2, 4]]]


def test_a_job_of_giveway_run_hears_its_notice(site, slurm):
    me = Login(slurm)
    job = me.submit("--checkpoint", "on-notice", "--", "sleep", "600")
    server = site.serve(policy=POLICY % ("1s", "10m")).says("is being stopped in")

    eventually(lambda: (job, "reclaimed") in [(r.job, r.ending) for r in runs_in(server.ledger)])
    assert slurm.job(job).restarts == 1


def test_a_job_of_giveway_run_that_cannot_save_outlasts_a_withdrawn_notice(site, slurm):
    me = Login(slurm)
    job = me.submit("--grace", "1s", "--", "sleep", "600")
    server = site.serve(policy=POLICY % ("1s", "10m")).says("is being stopped in")
    time.sleep(2)  # Its own grace is over.

    me.ok("snooze", job)

    server.says(f"job {job} runs on")
    story = me.why(job)
    assert (story["state"], story["attempts"]) == ("running", 1)


def test_a_plain_user_may_run_only_shadow_mode_which_changes_nothing(site, slurm):
    refused = site.serve(user=STRANGER).says("set AdminLevel=Operator")
    assert refused.process.wait() == 77
    spies, calls = site.folder / "spies", site.folder / "calls"
    spies.mkdir()
    calls.touch()
    calls.chmod(0o666)
    for name in ("squeue", "sinfo", "sacct", "scontrol"):
        real = shutil.which(name, path=slurm.environment["PATH"])
        (spies / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{calls}\nexec {real} "$@"\n')
        (spies / name).chmod(0o755)
    job = running(slurm)

    server = site.serve("--shadow", user=STRANGER, env={"PATH": str(spies)})
    server.says(f"would give notice to job {job} of nobody, team vision, and have it requeued")
    eventually(lambda: "shadow mode stops no job" in json.dumps(server.status()["jobs"]))
    server.stop()

    commands = [line.split() for line in calls.read_text().splitlines()]
    assert all("show" in words for words in commands if words[0] == "scontrol")
    programs = [words[0] for words in commands]
    assert 0 <= programs.count("squeue") - programs.count("sinfo") <= 1
    assert "failed" not in server.log()
    assert "not on PATH" not in server.log()
    assert (slurm.job(job).state, slurm.job(job).comment) == ("RUNNING", "")


def test_shadow_mode_prices_idle_gpus_and_has_a_dashboard(site, slurm, page):
    def ask(*words):
        where = {"GIVEWAY_HOME": str(server.home), "GIVEWAY_SLURM_STATUS": ""}
        done = site.giveway(*words, user=STRANGER, **where)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def report():
        time.sleep(1)
        return json.loads(ask("report", "--shadow", "--json"))

    site.use("n1", 1, 90)
    idle, _busy = running(slurm), running(slurm)
    slurm.submit("--gpus=4", "--time=60", user=OWNER)
    policy = POLICY % ("1s", "1s") + "prices: {default: 3600}"
    server = site.serve("--shadow", policy=policy, user=STRANGER).says("would give notice")
    time.sleep(3)  # There is no report until the first verdicts are written.
    eventually(lambda: report()["totals"]["idle"]["seconds"] >= 5, report)

    assert ask("status").startswith("Shadow mode")
    assert "shadow mode stops no job" in ask("why", idle)
    page.goto(ask("dashboard").strip())
    expect(page.locator("header")).to_contain_text("shadow mode", timeout=120_000)
    expect(page.locator("#idle")).to_contain_text("shadow mode stops no job", timeout=120_000)
    check_page(page, "slurm-shadow-overview")
    page.locator("#idle").get_by_role("link").click()
    expect(page.locator("#job-now")).to_contain_text("shadow mode stops no job", timeout=120_000)

    site.use("n1", 0, 90)
    eventually(lambda: report()["woke"], report)
    server.stop()
    found = report()
    [line], [woke], [cluster] = found["idle"], found["woke"], found["clusters"]
    assert (line["job"], line["team"], line["gpus"], woke["job"]) == (idle, "vision", 1, idle)
    assert line["cost"] == pytest.approx(line["seconds"], abs=0.01)
    assert line["seconds"] < cluster["watched_seconds"]
    assert found["sooner"] == found["gave_way"] == found["kept_waiting"] == []
    assert "would have been taken back from 1 job" in ask("report", "--shadow", "--html=r.html")
    page.goto((site.folder / "r.html").as_uri())
    assert check_page(page, "slurm-shadow-report").count("only idle GPUs are judged") == 1
    assert (slurm.job(idle).state, slurm.job(idle).restarts) == ("RUNNING", 0)


def test_two_servers_signal_once_and_kill_9_leaves_nothing_held(site, slurm):
    script = """srun sh -c "trap 'echo heard' URG; while :; do sleep 0.1; done" """
    job = running(slurm, script=script)
    servers = [site.serve(policy=POLICY % ("2s", "10m"), name=name) for name in "ab"]
    servers[0].says("following")
    site.serve().says("already running in")

    eventually(lambda: "it will be requeued" in slurm.output(job), servers[0].log)
    eventually(lambda: any("had no warning from this server" in each.log() for each in servers))
    for server in servers:
        server.kill()

    assert slurm.output(job).count("heard") == 1
    left = slurm.job(job)
    assert (left.state, left.may_requeue, left.priority > 0) == ("RUNNING", True, True)
    assert marks.with_reclaim(left.comment, None) == ""
    slurm.run("scontrol", "requeue", job, user=OWNER)
    slurm.release_requeued(job)
    assert slurm.wait_for(job, "RUNNING").restarts == 1


@pytest.mark.parametrize("fault", ["stopped", "frozen"])
def test_without_a_controller_no_job_ends_or_idles(site, slurm, fault):
    site.use("n1", 0, 90)
    job = running(slurm)
    port = free_port()
    server = site.serve(f"--metrics=127.0.0.1:{port}", policy=POLICY % ("1h", "1s"))
    eventually(lambda: server.status()["jobs"][job]["utilisation"] == 90)
    controller = int((slurm.folder / "cluster/slurmctld.pid").read_text())

    if fault == "stopped":
        # Until a node registers with the new controller, its jobs are given GPUs with no index.
        for node in slurm.node_names:
            site.callback(slurm.start, node)
            site.callback(slurm.stop, node)
        slurm.stop("slurmctld")
    else:
        os.kill(controller, signal.SIGSTOP)
    try:
        server.says("Slurm cannot be read")
        site.use("n1", 0, 0)
        idle_from = time.time()
        eventually(lambda: server.status()["written_at"] > idle_from + 6)
        assert server.status()["jobs"][job]["idle"] is None
        assert [run.ending for run in runs_in(server.ledger) if run.job == job] == [None]
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
            metrics = answer.read().decode()
        assert 'giveway_failing{part="cluster"} 1' in metrics
        assert 'giveway_held_gpus{team="vision",tier="standard"} 1' in metrics
    finally:
        if fault == "stopped":
            slurm.start("slurmctld")
        else:
            os.kill(controller, signal.SIGCONT)

    server.says("Slurm answers again").says("may be stopped")
    assert server.status()["jobs"][job]["started_at"] == slurm.job(job).start


def test_a_job_is_judged_by_its_own_gpus_and_not_at_all_without_their_series(site, slurm):
    busy, idle = running(slurm), running(slurm, "--no-requeue")
    labelled, unmeasured = (running(slurm, "-wn2", "--no-requeue") for _ in range(2))
    site.exporter.values = {}
    site.use("n1", 0, 90)
    site.use("n1", 1, 0)
    site.use("n2", 0, 0, hpc_job=labelled)
    time.sleep(5)  # The server begins by reading an idle period of the past.
    server = site.serve()

    slurm.wait_for(idle, "CANCELLED")
    slurm.wait_for(labelled, "CANCELLED")
    assert [slurm.job(job).comment for job in (busy, unmeasured)] == ["", ""]
    assert server.status()["jobs"][unmeasured]["idle"] is None


def test_work_on_a_gpu_that_no_job_has_keeps_the_jobs_of_its_node(site, slurm):
    site.use("n1", 1, 90)
    job = running(slurm, "--no-requeue")
    server = site.serve().says("on node n1, a GPU that Slurm has given to no job is busy")
    since = time.time()
    eventually(lambda: server.status()["written_at"] > since + 6)
    assert (server.status()["jobs"][job]["idle"], slurm.job(job).comment) == (None, "")

    site.use("n1", 1, 0)
    slurm.wait_for(job, "CANCELLED")


def test_the_ledger_agrees_with_sacct_after_kill_9_and_an_outage_of_slurmdbd(
    site, slurm, postgres, slack
):
    database = postgres.new_database()
    policy = "teams: {vision: {budget: {gpu_hours: 0.0001}}}"
    flags = [f"--database={database}", f"--webhook={slack.url}"]
    server = site.serve(*flags, policy=policy).says("following")
    eventually(lambda: "Slurm" not in str(server.status()["problems"]))
    time.sleep(2)
    victim = running(slurm, "--qos=yielding", script="trap exit TERM; sleep 600")
    slurm.run("sacctmgr", "-i", "modify", "qos", "yielding", "set", "GraceTime=0")
    assert slack.hears("team vision has used").endswith("of this month's budget.")
    server.kill()
    training.preempt(slurm)
    slurm.stop("slurmdbd")
    server = site.serve(*flags, policy=policy).says("until sacct works")
    slurm.release_requeued(victim)
    slurm.wait_for(victim, "RUNNING")
    slurm.run("scontrol", "requeue", victim)
    slurm.wait_for(slurm.submit("--gpus=2", script="sleep 1; exit 3"), "FAILED")
    slurm.start("slurmdbd")

    def of_this_test(runs):
        return [run for run in runs if int(run[0].partition("_")[0]) >= int(victim)]

    def recorded():
        runs = runs_in(database)
        return of_this_test([(run.job, run.started_at, run.ended_at, run.ending) for run in runs])

    def accounted():
        runs = slurm.cluster.ended_runs(0, time.time() + 1)
        return sorted(of_this_test([(run.id, run.start, run.end) for run in runs if run.start]))

    endings = ["exited", "exited", "preempted", "requeued"]
    eventually(lambda: sorted(str(run[3]) for run in recorded()) == endings, recorded)
    eventually(lambda: len(accounted()) == 4, accounted)
    for ours, slurms in zip(sorted(recorded()), accounted(), strict=True):
        # Slurm cuts its times to whole seconds.
        assert ours[:3] == (*slurms[:2], pytest.approx(slurms[2], abs=1))


def test_private_data_never_makes_jobs_look_ended(site, slurm):
    site.use("n1", 0, 90)
    job = running(slurm)
    server = site.serve("--shadow", user=STRANGER).says("following")
    slurm.configure({"PrivateData": "jobs"})
    try:
        server.says("PrivateData hides jobs from user bin")
        assert [run.ending for run in runs_in(server.ledger) if run.job == job] == [None]
        site.serve("--shadow", user=STRANGER, name="b").says("PrivateData hides jobs")

        operator = site.serve(f"--publish={site.published}", user=OPERATOR, name="c")
        assert job in operator.status()["jobs"]
        eventually(site.published.exists)
        done = site.giveway("status", user=OWNER)
        assert (done.returncode, job in done.stdout) == (0, True)
        assert "Permission denied" in done.stderr
    finally:
        slurm.configure({"PrivateData": None})
