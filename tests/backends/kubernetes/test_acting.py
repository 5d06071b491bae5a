"""A user with rights in one namespace acts on Jobs by the commands of one machine."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from giveway import jobs
from giveway._backends.kubernetes import KubernetesBackend
from tests.backends.submitting.researcher import Researcher
from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.operators import JobSet, replicated_job
from tests.drivers.kubernetes.harness.runtime import Runtime
from tests.processes import finish, start_giveway
from tests.support import assert_refused, eventually, giveway

RIGHTS = [
    ("batch", "jobs", "get list watch create patch delete"),
    ("", "pods", "get list watch patch delete"),
    ("", "pods/log", "get"),
    ("", "events", "list"),
    ("", "services", "get create patch"),
]
SAVES_AND_STAYS = "trap 'echo saved; exit 143' TERM; echo started; while :; do sleep 0.1; done"


class Tenant(Researcher):
    """This is a user who has the manual's rights in the namespace of team a, and no others."""

    def __init__(self, cluster, name="ana", rights=RIGHTS):
        rules = [
            {"apiGroups": [group], "resources": [resource], "verbs": verbs.split()}
            for group, resource, verbs in rights
        ]
        super().__init__(cluster, name, rules)

    def submit(self, name, script, *, pods=1, gpus=1, labels=None, **keys):
        """Make a Job as `run` does."""
        body = manifests.job(name, pods, gpus=gpus)
        keys = {"user": self.name, "at_limit": "end", **keys}
        annotations = {f"giveway.dev/{key.replace('_', '-')}": text for key, text in keys.items()}
        body["metadata"] |= {"annotations": annotations, "labels": labels or {}}
        body["spec"]["backoffLimit"] = 0
        body["spec"]["template"]["spec"]["subdomain"] = name
        body["spec"]["template"]["spec"]["containers"][0] |= {
            "command": ["sh", "-c", script] if isinstance(script, str) else script,
            "env": [{"name": "GIVEWAY_CHECKPOINT_DIR", "value": f"/work/{name}"}],
        }
        return self.cluster.create("jobs", body)

    def submit_sweep(self, name, count, script, **options):
        for number in range(1, count + 1):
            labels = {"giveway.dev/sweep": name, "giveway.dev/task": str(number)}
            own_script = f"N={number}; {script}"
            self.submit(
                f"{name}-{number}", own_script, labels=labels, tasks=f"1-{count}", **options
            )

    def tries(self, *words):
        return giveway(*words, "--kubeconfig", self.kubeconfig)

    def does(self, *words, exit_code=0):
        done = self.tries(*words)
        assert done.returncode == exit_code, done
        return done

    def starts(self, *words):
        words = [words[0], "--kubeconfig", str(self.kubeconfig), *words[1:]]
        return start_giveway(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def why(self, job_id):
        return json.loads(self.does("why", job_id, "--json").stdout)

    def listed(self, *words):
        found = json.loads(self.does("status", "--json", *words).stdout)["jobs"]
        return {job["id"].partition("/")[2]: job.get("tasks") or job["state"] for job in found}

    def live_pods(self, name, count=1):
        return self.cluster.pods(count, **{"job-name": name})


@pytest.fixture
def ana(cluster):
    tiers = {"critical": {"teams": ["b"]}}
    cluster.add_nodes(1, 4).set_policy({"a": {}, "b": {}}, tiers=tiers).serve()
    with Runtime(cluster, PATH=f"{Path(sys.executable).parent}:{os.defpath}"):
        tenant = Tenant(cluster)
        yield tenant
        tenant.clear_away()


@pytest.mark.long
def test_a_job_is_followed_changed_stopped_and_resumed(ana):
    job = f"{ana.namespace}/train"
    ana.submit("train", f"test -e last && echo ended && exit 3; {SAVES_AND_STAYS}")
    follower = ana.starts("logs", "-f", "train")
    assert follower.stdout.readline() == "started\n"

    updated = ana.does("update", "train", "--tier", "experiment", "--time-limit", "2h")
    assert updated.stdout.startswith(f"job {job} is in tier experiment, limited to 2h. It is runn")
    assert_refused(ana.tries("update", "train", "--tier", "critical"), "not changed", "critical")
    assert "what runs goes on" in ana.does("hold", "train").stdout
    ana.does("requeue", "train")
    assert follower.stdout.readline() == "saved\n"
    eventually(lambda: ana.why("train")["state"] == "waiting")
    assert ana.why("train")["reason"]["kind"] == "on-hold"
    ana.does("release", "train")
    assert follower.stdout.readline() == "started\n"
    assert ana.live_pods("train")[0].record["traits"]["tier"] == "experiment"

    assert f"job {job} is cancelled" in ana.does("cancel", "--mine").stdout
    followed = finish(follower)
    assert (followed.returncode, followed.stdout) == (0, "saved\n")
    assert f"attempt 1 of job {job} ended: " in followed.stderr
    assert "gone" not in followed.stderr
    assert f"cancelled by {ana.name}" in ana.does("wait", "train", exit_code=130).stderr
    assert ana.listed() == {"train": "cancelled"}

    (ana.cluster.folder / "last").touch()
    assert ana.does("resume", "train").stdout == f"{job}\n"
    ana.does("wait", job, exit_code=3)
    logs = ana.does("logs", "train")
    assert logs.stdout == "ended\n"
    assert f"the output of attempt 2 of job {job} is gone" in logs.stderr
    story = ana.does("why", "train").stdout
    assert "has ended (failed). It exited with code 3." in story
    assert "Its last lines were:\n  ended\n" in story
    assert_refused(ana.tries("hold", "train"), "has ended (failed)", "giveway rerun")


@pytest.mark.slow
@pytest.mark.long
def test_a_sweeps_failed_tasks_run_again_and_so_does_what_waited_for_it(ana):
    sweep = f"{ana.namespace}/grid"
    script = 'echo "$N $GIVEWAY_CHECKPOINT_DIR"; test $N != 2 -o -e mended || exit 7'
    ana.submit_sweep("grid", 3, script, values='{"lr": "0.1"}')
    ana.submit("report", "true", after="grid")

    assert "3 tasks: 2 done, 1 failed" in ana.does("wait", "grid", exit_code=7).stderr
    assert "was to run after" in ana.does("wait", "report", exit_code=130).stderr
    assert ana.listed("--state", "failed") == {"grid": {"done": 2, "failed": 1}}
    assert ana.listed("grid.2-3") == {"grid.2": "failed", "grid.3": "done"}
    assert f"  failed: {sweep}.2\n" in ana.does("why", "grid").stdout

    assert_refused(ana.tries("resume", "report"), f"after job {sweep}, which did not succeed")
    (ana.cluster.folder / "mended").touch()
    repeat = ana.does("rerun", "--failed", "grid")
    assert repeat.stdout == f"{sweep}.2\n"
    assert f"job {ana.namespace}/report was cancelled because" in repeat.stderr
    ana.does("wait", "report", "grid")
    assert ana.does("logs", "grid.1-2").stdout.splitlines() == [
        f"==> {sweep}.1 lr=0.1 <==",
        "1 /work/grid-1",
        f"==> {sweep}.2 lr=0.1 <==",
        "2 /work/grid-2",
        "2 /work/grid-2.run2",
    ]


def test_run_stays_with_its_job_and_exits_as_that_does(ana):
    done = ana.attempt("--image", "train:1", "--", "sh", "-c", "echo one; printf two; exit 5")

    assert (done.returncode, done.stdout) == (5, "one\ntwo")
    assert "its pods" not in done.stderr
    [name] = ana.jobs()
    ana.does("wait", f"job.batch/{name}", exit_code=5)
    for command in ("why", "logs"):
        assert_refused(ana.tries(command, "sh"), f"Did you mean {name}?")
        assert_refused(ana.tries(command, "job/nothing"), "no job 'nothing'", ana.namespace)
    assert_refused(ana.attempt("--image=i", "--after=sh", "true"), f"Did you mean {name}?")


@pytest.mark.slow
def test_run_tells_of_a_preemption_and_cancels_its_job_when_it_is_stopped(ana):
    run = ana.starts(
        "run", "--image=i", "--gpus=4", "--tier=experiment", "--", "sh", "-c", SAVES_AND_STAYS
    )
    assert run.stdout.readline() == "started\n"
    urgent = ana.cluster.submit("urgent", 4, "critical", team="b").runs()
    assert run.stdout.readline() == "saved\n"
    urgent.delete()
    assert run.stdout.readline() == "started\n"

    run.terminate()

    done = finish(run)
    assert (done.returncode, done.stdout) == (130, "saved\n")
    assert "is running again (attempt 2) on node n0" in done.stderr
    assert "gone" not in done.stderr
    assert list(ana.listed("--mine").values()) == ["cancelled"]


@pytest.mark.slow
def test_a_sweep_of_run_and_the_results_of_functions_come_back(ana):
    sweep = ana.attempt("--image=i", "--each=code=0,4", "--", "sh", "-c", "exit {code}")
    assert sweep.returncode == 4, sweep

    with jobs.Executor(kubeconfig=str(ana.kubeconfig), image="i", gpus=0) as pool:
        assert list(pool.map(pow, range(10), [2] * 10)) == [number**2 for number in range(10)]


@pytest.mark.slow
def test_wait_outlasts_a_restart_of_the_api_server(own_cluster):
    cluster = own_cluster
    cluster.add_nodes(1)
    ana = Tenant(cluster)
    ana.submit("train", "true")
    pod = ana.live_pods("train")[0]
    backend = KubernetesBackend(ana.kubeconfig, None, None, (remarks := []).append)
    updates = backend.watch("train")
    assert next(updates)["state"] == "waiting"

    cluster.plane.end("kube-apiserver")
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(list, updates)
        eventually(lambda: any("still waiting" in each for each in remarks))
        cluster.plane.start_api_server()
        pod.ends()

    assert rest.result()[-1]["exit_code"] == 0


@pytest.mark.slow
def test_a_gangs_lines_have_their_ranks_and_its_service_outlasts_a_rerun(ana):
    cluster = ana.cluster
    script = "echo rank $JOB_COMPLETION_INDEX; printf unended"
    job = ana.submit("pair", script, pods=2, gang="pair", gang_size="2")
    owned = {"name": "pair", "ownerReferences": manifests.owned_by(job)}
    cluster.create("services", {"metadata": owned, "spec": {"clusterIP": "None"}})
    ana.does("wait", "pair")
    expected = ["[0] rank 0", "[0] unended", "[1] rank 1", "[1] unended"]
    assert sorted(ana.does("logs", "pair").stdout.splitlines()) == expected

    ana.does("rerun", "pair")
    ana.does("wait", "pair")

    assert sorted(ana.does("logs", "pair").stdout.splitlines()) == sorted(expected * 2)
    assert [run["attempt"] for run in ana.why("pair")["runs"]] == [1, 2]
    service = path_of("services", ana.namespace, "pair")
    assert cluster.api.get(service)
    cluster.api.delete(path_of("jobs", ana.namespace, "pair"), propagationPolicy="Background")
    eventually(lambda: not (cluster.api.get(service) or cluster.api.items("pods", ana.namespace)))


@pytest.mark.slow
def test_each_way_to_end_has_the_exit_code_of_one_machine(ana):
    ana.submit("slow", SAVES_AND_STAYS, time_limit="1s")
    ana.submit("typo", ["no-such-program"])
    ana.submit(
        "gang",
        "test $JOB_COMPLETION_INDEX = 1 && exit 9; sleep 600",
        pods=2,
        gang="g",
        gang_size="2",
    )
    ana.submit("never", "true", hold="true")
    waiter = ana.starts("wait", "never")

    assert "time limit" in ana.does("wait", "slow", exit_code=124).stderr
    assert "could not run a command" in ana.does("wait", "typo", exit_code=127).stderr
    assert "executable file not found" in ana.does("logs", "typo").stdout
    ana.does("wait", "gang", exit_code=9)
    assert "has no pod that has run" in ana.does("logs", "--tail=1", "never").stderr
    ana.cluster.api.delete(path_of("jobs", ana.namespace, "never"), propagationPolicy="Background")
    assert finish(waiter).returncode == 125
    ana.does("resume", "slow", "--time-limit", "1h")
    assert ana.live_pods("slow")[0].runs().record["traits"]["time_limit"] == 3600
    assert_refused(ana.tries("rerun", "slow"), "has not ended", "giveway requeue")


@pytest.mark.slow
def test_a_job_that_is_deleted_as_soon_as_it_ends_keeps_its_exit_code(ana):
    ana.submit("brief", "echo started; until test -e go; do sleep 0.1; done; exit 6")
    path = path_of("jobs", ana.namespace, "brief")
    ana.cluster.api.patch(path, {"spec": {"ttlSecondsAfterFinished": 0}})
    ana.live_pods("brief")[0].runs()
    updates = KubernetesBackend(ana.kubeconfig, None, None, pytest.fail).watch("brief")
    assert next(updates)["state"] == "running"

    (ana.cluster.folder / "go").touch()
    eventually(lambda: ana.cluster.api.get(path) is None)

    assert [(job["state"], job["exit_code"]) for job in updates] == [("failed", 6)]


@pytest.mark.slow
def test_waiting_tasks_are_changed_and_cancelled_by_ranges_and_filters(ana):
    ana.submit_sweep("grid", 6, SAVES_AND_STAYS, gpus=4, at_once="1")
    ana.live_pods("grid-1")[0].runs()
    Tenant(ana.cluster, "ben").submit("other", "true", gpus=4)
    ana.live_pods("other")[0].waits("Unschedulable")

    misspelt = ana.tries("update", "other", "--tier", "critcal")
    assert_refused(misspelt, "is not changed: --tier: ", "Did you mean 'critical'?")
    ana.live_pods("other")[0].waits("Unschedulable")
    updated = ana.does("update", "grid.3-4", "--tier", "experiment")
    assert (updated.stderr, "is in tier experiment" in updated.stdout) == ("", True)
    assert ana.does("hold", "grid.2").stdout == f"job {ana.namespace}/grid.2 is on hold\n"
    cancelled = ana.does("cancel", "--state", "waiting")

    assert cancelled.stdout == f"range {ana.namespace}/grid.2-6 is cancelled\n"
    assert ana.listed() == {"grid": {"running": 1, "cancelled": 5}, "other": "waiting"}
    assert ana.listed("--name", "ot*") == {"other": "waiting"}
    assert list(ana.listed("--mine", "--team", "a")) == ["grid"]
    assert ana.does("resume", "grid.4-9").stdout == f"{ana.namespace}/grid.4-6\n"
    assert_refused(ana.tries("logs", "grid.7"), "there is no task", "has 1-6")
    assert_refused(ana.tries("wait", "other.1"), "is not a sweep")
    assert_refused(ana.tries("cancel", "../nodes"), "names no")
    assert_refused(ana.tries("cancel", "No Such"), "there is no job")
    assert_refused(ana.tries("wait", "gird"), "there is no job 'gird'")
    assert_refused(ana.tries("status", "--state", "runing"), "Did you mean 'running'?")


@pytest.mark.slow
def test_other_workloads_are_acted_on_as_far_as_that_has_a_meaning(ana):
    cluster = ana.cluster
    admin = ["--kubeconfig", cluster.plane.kubeconfig]
    cluster.create("deployments", manifests.replicated("api"))
    cluster.create("jobs", manifests.job("plain"))
    cluster.create("jobs", manifests.job("foreign", schedulerName="default-scheduler"))
    running = cluster.submit("bare").runs()
    waiting = cluster.submit("large", 4).waits("Unschedulable")
    pod = ana.live_pods("plain")[0].runs()

    assert_refused(giveway("cancel", f"{ana.namespace}/api", *admin), "Deployment", "Scale it")
    assert_refused(giveway("wait", f"{ana.namespace}/api", *admin), "never ends")
    assert_refused(ana.tries("cancel", pod.name), f"a part of {ana.namespace}/job/plain")
    assert_refused(ana.tries("cancel", "foreign"), "its scheduler is default-scheduler")
    assert_refused(ana.tries("requeue", "bare"), "has no controller")
    ana.does("cancel", "bare", "large", "job/plain")

    running.goes()
    waiting.goes()
    ana.does("wait", "plain", exit_code=130)


@pytest.mark.slow
def test_a_jobset_is_cancelled_and_resumed_whole(cluster):
    part = replicated_job("node", 2, gpus=2, labels={"app": "set"})
    jobset = JobSet(cluster, "set", part)
    pods = jobset.make("node")
    cluster.add_nodes(1).serve()
    [pod.runs() for pod in pods]
    ana = Tenant(cluster, rights=[*RIGHTS, ("jobset.x-k8s.io", "jobsets", "get list watch patch")])
    whole = f"{ana.namespace}/jobset/set"

    assert_refused(ana.tries("cancel", "set-node-0"), f"a part of {whole}")
    assert f"job {whole} is cancelled" in ana.does("cancel", "set").stdout
    eventually(jobset.follow_suspension)
    ana.does("wait", "jobset/set", exit_code=130)
    eventually(lambda: ana.why(whole)["state"] == "cancelled")
    assert_refused(ana.tries("rerun", whole), "only a Job can be made anew")
    assert ana.does("resume", whole).stdout == f"{whole}\n"

    eventually(lambda: not jobset.follow_suspension())
    [pod.runs() for pod in cluster.pods(2, app="set")]


@pytest.mark.slow
def test_a_missing_right_is_named_and_nothing_is_lost(ana):
    uid = ana.submit("once", "echo hello")["metadata"]["uid"]
    ana.submit("held", "true", hold="true")
    reader = Tenant(ana.cluster, "ben", [("batch", "jobs", "list delete"), ("", "pods", "list")])

    reader.does("wait", "once")
    assert_refused(reader.tries("logs", "once"), 'get resource "pods/log"', exit_code=77)
    assert_refused(reader.tries("cancel", "held"), 'patch resource "jobs"', exit_code=77)
    assert_refused(reader.tries("rerun", "once"), 'create resource "jobs"', exit_code=77)
    assert_refused(ana.tries("wait", "default/x"), 'in the namespace "default"', exit_code=77)
    assert ana.cluster.api.get(path_of("jobs", ana.namespace, "once"))["metadata"]["uid"] == uid

    ana.cluster.api.delete(path_of("pods", ana.namespace))
    assert "has been removed" in ana.does("logs", "once", exit_code=66).stderr


@pytest.mark.slow
def test_status_of_many_jobs_is_short_and_counts_them_all(ana):
    for number in range(300):
        ana.submit(f"job-{number}", "true", hold="true")
    eventually(lambda: (ana.cluster.status() or {}).get("job_counts", {}).get("waiting") == 300)

    lines = ana.does("status").stdout.splitlines()

    assert lines[-1] == "... and 285 more: 285 waiting. --all lists them."
    assert len(ana.listed("--all")) == 300


@pytest.mark.slow
def test_a_rerun_right_after_a_cancel_leaves_no_pod_to_run_by_itself(cluster):
    cluster.add_nodes(1)
    ana = Tenant(cluster)
    ana.submit("train", "true")
    old = ana.live_pods("train")[0]
    assert "no scheduler is leading" in ana.does("cancel", "train").stderr

    rerun = ana.starts("rerun", "train")
    with pytest.raises(subprocess.TimeoutExpired):
        rerun.wait(3)
    cluster.serve()

    assert finish(rerun).returncode == 0
    old.goes()
    assert ana.live_pods("train")[0].runs().name != old.name
    ana.clear_away()


@pytest.mark.slow
def test_a_hold_in_a_pod_template_is_shown_and_released(ana):
    body = manifests.job("train", labels={"giveway.dev/hold": "ben"})
    ana.cluster.create("jobs", body)
    pod = ana.live_pods("train")[0].waits("OnHold")
    assert ana.why("train")["reason"]["kind"] == "on-hold"

    ana.does("release", "train")

    pod.runs()


@pytest.mark.slow
def test_a_job_of_a_namespace_that_has_opted_in_is_resumed_though_it_never_ran(ana):
    # Only its pods would name Giveway, and a cancelled Job has none.
    body = manifests.job("train", schedulerName="default-scheduler")
    body["spec"]["suspend"] = True
    body["metadata"]["annotations"] = {"giveway.dev/cancel": "ana"}
    ana.cluster.create("jobs", body)

    def annotations():
        return ana.jobs()["train"]["metadata"].get("annotations", {})

    eventually(lambda: "giveway.dev/ended" in annotations())

    ana.does("resume", "train")

    assert "giveway.dev/cancel" not in annotations()


@pytest.mark.slow
def test_the_schedulers_namespace_is_not_taken_for_the_jobs(ana):
    body = manifests.job("train.1", labels={"giveway.dev/hold": "ana"})
    body["spec"]["completionMode"] = "NonIndexed"
    ana.cluster.create("jobs", body)
    other = ana.cluster.namespace("b")
    admin = ["--kubeconfig", ana.cluster.plane.kubeconfig, "--namespace", other]

    for words in (["cancel", "--mine"], ["cancel", f"{ana.namespace}/train.1"], ["rerun", "x"]):
        assert_refused(giveway(*words, *admin), "--namespace says where Giveway runs")

    assert ana.why("train.1")["reason"]["kind"] == "on-hold"
    ana.run("--after", "train.1", "--", "true")  # It is a Job, though its name is like a task's.


@pytest.mark.slow
def test_a_cancel_warns_that_it_can_hold_up_a_cronjob(ana):
    template = {"spec": manifests.job("any")["spec"]}
    spec = {"schedule": "0 0 1 1 *", "jobTemplate": template}
    nightly = ana.cluster.create(
        "batch/v1/cronjobs", {"metadata": {"name": "nightly"}, "spec": spec}
    )
    body = manifests.job("nightly-1")
    body["metadata"]["ownerReferences"] = manifests.owned_by(nightly)
    ana.cluster.create("jobs", body)

    assert "CronJob nightly counts" in ana.does("cancel", "nightly-1").stderr


@pytest.mark.slow
def test_a_job_is_snoozed_by_the_id_that_run_gave_it(ana):
    name = ana.run("--", "sleep", "600")
    pod = ana.live_pods(name)[0].runs()

    assert f"job {ana.namespace}/{name} will not be reclaimed" in ana.does("snooze", name).stdout

    assert "giveway.dev/snooze-until" in pod.annotations
    assert_refused(ana.tries("snooze", "other"), "there is no pod", "nor a job")
