"""The chart's own pods run the Dockerfile's image on a real kubelet, as the manual installs them.

The stories run in order on one cluster, and each begins where the last one ended.
"""

import json
import shutil
import socket
import sys
import urllib.request
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.checkpoint.runs import EXAMPLES, HERE, story
from tests.drivers.kubernetes.harness import image, manifests, real_node
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import CHART, HOME
from tests.drivers.kubernetes.harness.kubectl import kubectl
from tests.drivers.kubernetes.harness.manifests import container
from tests.processes import start_giveway
from tests.store.postgres import Postgres
from tests.support import ROOT, eventually, giveway

POLICY = """
team_defaults: {protected: 1}
preemption: {grace: 10m, min_runtime: 0s, patience: 0s}
tiers: {critical: {max_grace: 10m}}
"""
A_LARGE_SORT = """
import sqlite3
numbers = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 100000)"
database = sqlite3.connect("/var/lib/giveway/other.db")
print(len(database.execute(f"{numbers} SELECT i FROM n ORDER BY randomblob(99)").fetchall()))
"""


@pytest.mark.usefixtures("programs")
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_chart_runs_the_image(tmp_path):
    real_node.need(*image.PROGRAMS)
    with Postgres():
        pass  # A skip has to come from this process.
    image.build(tmp_path, tmp_path / "giveway.tar")

    real_node.run_privately(__name__, tmp_path)


class Release:
    """This is a platform engineer's view of the installed chart, through helm and kubectl."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._api = cluster.api

    def helm(self, verb, *words, policy=None):
        if policy:
            self._cluster.policy_file.write_text(policy)
            words += (f"--set-file=policy={self._cluster.policy_file}",)
        words += ("--reuse-values",) if verb == "upgrade" else ()
        self._cluster.plane.helm(verb, "giveway", CHART, "--wait", *words)

    def kubectl(self, *words):
        return kubectl(self._cluster.plane, f"--namespace={HOME}", *words)

    def pod(self, name):
        return self._api.get(path_of("pods", HOME, name))

    def container(self, name):
        return self.pod(name)["status"]["containerStatuses"][0]

    def replicas(self, count):
        """Return their names, once there are so many, and all are ready."""

        def ready():
            pods = self._api.items("pods", HOME, "labelSelector=app.kubernetes.io/name=giveway")
            states = [pod["status"].get("containerStatuses", [{}])[0] for pod in pods]
            are_ready = len(pods) == count and all(state.get("ready") for state in states)
            return are_ready and {pod["metadata"]["name"] for pod in pods}

        return eventually(ready, lambda: self.kubectl("describe", "pods"))

    def leader(self, among):
        def holder():
            lease = self._api.get(path_of("leases", HOME, "giveway"))
            name = lease["spec"].get("holderIdentity", "").rpartition("_")[0]
            return name in among and name

        return self.says(eventually(holder, f"one of {among} to lead"), "scheduling, with")

    def says(self, name, text):
        def log():
            return self.kubectl("logs", name)

        eventually(lambda: text in log(), lambda: f"{text!r} in {log()}")
        assert "Traceback" not in log(), log()
        assert "forbidden" not in log(), log()
        return name

    def runs_in_ledger(self, name, *words):
        said = self.kubectl("exec", name, "--", "giveway", "report", "--json", "--since=1h", *words)
        assert said.startswith("{"), said
        return json.loads(said)["total"]["runs"]

    def metrics(self, name):
        url = f"http://{self.pod(name)['status']['podIP']}:8083/metrics"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.read().decode()


def sleeper(cluster, name, seconds, **fields):
    script = f"trap exit TERM; sleep {seconds} & wait"
    main = container(gpus=1, command=["sh", "-c", script]) | {"image": real_node.IMAGE}
    return cluster.submit(name, containers=[main], restartPolicy="Never", **fields)


def schedules_a_pod(cluster, name, **fields):
    pod = sleeper(cluster, name, 1, **fields)
    eventually(lambda: pod.read()["status"]["phase"] == "Succeeded", lambda: pod.read()["status"])


def story_of_the_first_install(cluster, release):
    ours = f"--set=image.repository={image.REPOSITORY},image.tag={image.TAG},shadow=true"
    with pytest.raises(AssertionError, match="giveway-policy-check"):
        release.helm("install", ours, policy="teams: {a: {garantee: 1}}")
    assert "garantee" in release.kubectl("logs", "job/giveway-policy-check")
    assert not cluster.api.items("deployments", HOME)

    cluster.plane.helm("uninstall", "giveway")
    release.helm("install", ours, policy=POLICY)

    [shadow] = release.replicas(1)
    release.says(shadow, "in shadow mode")
    eventually(lambda: "giveway_shadow 1" in release.metrics(shadow), "its metrics")


def story_of_asking_the_shadow(cluster, release):
    """These are the commands of the manual, and of the chart's notes."""

    def says(text, *words):
        def ask():
            return release.kubectl("exec", "deploy/giveway", "--", "giveway", *words)

        return eventually(lambda: text in (said := ask()) and said, ask)

    pod = sleeper(cluster, "unserved", 1, team="c", schedulerName="nobody")

    assert says(pod.id, "status", "--kubernetes").startswith("Shadow mode")
    says(f"would have started it on {real_node.NODE}", "why", "--kubernetes", pod.id)
    says("http://127.0.0.1:8080/?token=", "dashboard", "--kubernetes")
    says("1 job would have started sooner", "report", "--shadow")
    page = says(pod.id, "report", "--html", "-")
    assert page.lower().startswith("<!doctype html>")
    assert page.rstrip().endswith("</html>")
    pod.delete().goes()


def story_of_a_stop_during_the_start(cluster):
    """The replica is still waiting for its first answer, from a server that never gives one."""
    with socket.create_server((real_node.ADDRESS, 0)) as silent:
        silent.settimeout(120)
        settings = zip(("HOST", "PORT"), silent.getsockname(), strict=True)
        env = [{"name": f"KUBERNETES_SERVICE_{key}", "value": str(v)} for key, v in settings]
        main = container(env=env) | {"image": f"{image.REPOSITORY}:{image.TAG}"}
        fields = {"containers": [main], "restartPolicy": "Never", "nodeName": real_node.NODE}
        pod = cluster.submit("starting", team="c", **fields).runs()

        with silent.accept()[0]:
            real_node.send_signal(pod.read(), "SIGTERM")

            eventually(lambda: pod.read()["status"]["phase"] != "Running", "its exit")
    assert pod.read()["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 143


def story_of_one_replica(cluster, release):
    release.helm("upgrade", "--set=shadow=false")
    only = release.leader(release.replicas(1))
    job = YAML(typ="safe").load(ROOT / "examples/kubernetes/first.yaml")
    job["spec"]["template"]["spec"]["containers"][0]["image"] = real_node.IMAGE

    cluster.create("jobs", job)

    [pod] = cluster.pods(1, **{"job-name": "first"})
    pod.runs(on=real_node.NODE)
    eventually(lambda: release.runs_in_ledger(only, "--kubernetes") == 1, "the run's entry")
    queue = path_of("giveway.dev/v1/teamqueues", pod.namespace, pod.namespace)
    eventually(lambda: (found := cluster.api.get(queue)) and found["status"]["used"] == 1)
    assert release.kubectl("exec", only, "--", "id", "-u") == "65532\n"
    assert "Read-only file system" in release.kubectl("exec", only, "--", "touch", "/var/tmp/a")
    assert release.kubectl("exec", only, "--", "python", "-c", A_LARGE_SORT) == "100000\n"

    with pytest.raises(AssertionError, match="giveway-policy-check"):
        release.helm("upgrade", policy="tiers: {gold: {}, standard: {}}")
    assert f"which job {pod.id} is in" in release.kubectl("logs", "job/giveway-policy-check")
    assert release.replicas(1) == {only}
    cluster.api.delete(path_of("jobs", pod.namespace, "first"), propagationPolicy="Background")
    cluster.api.delete(pod.path, gracePeriodSeconds=1)
    pod.goes()


def story_of_two_replicas(cluster, release, database):
    port = int(database.rpartition(":")[2].partition("/")[0])
    real_node.offer_to_pods(port, at=(real_node.ADDRESS, port))
    url = database.replace("127.0.0.1", real_node.ADDRESS)
    secret = {"metadata": {"name": "mine"}, "stringData": {"database": url}}
    cluster.api.create("secrets", secret, HOME)
    steady = sleeper(cluster, "steady", 3600, priorityClassName="giveway-critical", team="b").runs()
    record = steady.record

    release.helm("upgrade", "--set=replicas=2,secret=mine")

    both = release.replicas(2)
    first = release.leader(both)
    [second] = both - {first}
    release.says(second, "standing by")
    assert "giveway_policy_refused 0" in release.metrics(first)
    assert "giveway_policy_refused" not in release.metrics(second)
    assert f"pod/{first} 8080" in dashboard_advice(cluster)
    schedules_a_pod(cluster, "by-the-first")

    real_node.send_signal(release.pod(first), "SIGTERM")
    ended = eventually(lambda: release.container(first)["lastState"].get("terminated"), "its exit")
    assert ended["exitCode"] == 0
    assert "stopped" in release.kubectl("logs", "--previous", first)
    release.kubectl("delete", "pod", first)
    release.leader({second})
    [third] = release.replicas(2) - {second}
    schedules_a_pod(cluster, "by-the-second")

    # A leader that hangs loses the lease, then its readiness, and is at last restarted.
    real_node.send_signal(release.pod(second), "SIGSTOP")
    release.leader({third})
    schedules_a_pod(cluster, "by-the-third")
    eventually(lambda: not release.container(second)["ready"], "the readiness probe to fail")
    release.helm("upgrade", "--wait=hookOnly", policy=POLICY + "prices: {default: 3}")
    release.says(third, "applied the changed policy")
    eventually(lambda: release.container(second)["restartCount"], "the liveness probe", 300)

    assert release.replicas(2) == {second, third}
    assert release.container(third)["restartCount"] == 0
    assert (steady.is_untouched, steady.record) == (True, record)
    eventually(lambda: release.runs_in_ledger(second) == 4, "the runs of all three leaders")


def story_of_a_users_job(cluster, release):
    """The image has `giveway.checkpoint`, so it serves as the job's too."""
    work = claim_a_folder(cluster, "work")
    for script in (HERE / "paced.py", EXAMPLES / "train_loop.py"):
        shutil.copy(script, work)
    # No DNS runs here, so the Service's name is given its addresses, with the leader's last.
    both = release.replicas(2)
    leader = release.leader(both)
    addresses = [release.pod(name)["status"]["podIP"] for name in (*both - {leader}, leader)]
    [served] = cluster.api.items("discovery.k8s.io/v1/endpointslices", HOME)
    assert {each["addresses"][0] for each in served["endpoints"]} == set(addresses)
    aliases = [{"ip": address, "hostnames": [f"giveway.{HOME}.svc"]} for address in addresses]
    template = cluster.folder / "template.json"
    template.write_text(json.dumps({"spec": {"hostAliases": aliases}}))
    as_user = ["--kubernetes", f"--kubeconfig={kubeconfig_of_a_user(cluster)}"]

    submitted = giveway(
        *("run", *as_user, "-d", f"--job-namespace={cluster.namespace()}", "--name=train"),
        *(f"--image={image.REPOSITORY}:{image.TAG}", f"--pod-template={template}"),
        *("--gpus=1", "--checkpoint=on-notice", "--volume=work", "--"),
        *("python", "/mnt/work/paced.py", 5, "/mnt/work/train_loop.py", 20),
    )

    assert submitted.returncode == 0, submitted.stderr
    job_id = submitted.stdout.strip()
    log = cluster.folder / "followed.log"
    with log.open("w") as file:
        following = start_giveway(["logs", *as_user, "-f", job_id], stdout=file)
    eventually(lambda: "holding at 5" in log.read_text(), log.read_text)

    # Its grace outlasts the test's patience, so this starts only if the save has been reported.
    schedules_a_pod(cluster, "urgent", priorityClassName="giveway-critical")

    waited = giveway("wait", *as_user, job_id)
    assert (waited.returncode, following.wait()) == (0, 0), waited.stderr
    assert [path.name for path in work.glob("giveway/*/save-*")] == ["save-000001-step-5"]
    assert story(log.read_text()) == [f"step {n}" for n in range(1, 21)]
    assert log.read_text().endswith(f"total {sum(range(21))}\n")
    namespace, name = job_id.split("/")
    assert not cluster.api.get(path_of("jobs", namespace, name))["status"].get("failed")
    told = json.loads(giveway("why", *as_user, job_id, "--json").stdout)
    assert (told["state"], told["preemptions"]) == ("done", 1)


def claim_a_folder(cluster, name):
    (folder := cluster.folder / name).mkdir()
    folder.chmod(0o777)
    volume = manifests.volume(name)
    volume["spec"] |= {"csi": None, "hostPath": {"path": str(folder)}}
    cluster.create("persistentvolumes", volume, team=None)
    cluster.create("persistentvolumeclaims", manifests.claim(name))
    return folder


def kubeconfig_of_a_user(cluster):
    """The user has Kubernetes' role `edit`, in one namespace."""
    namespace = cluster.namespace()
    cluster.create("serviceaccounts", {"metadata": {"name": "user"}})
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "edit"}
    subjects = [{"kind": "ServiceAccount", "name": "user", "namespace": namespace}]
    binding = {"metadata": {"name": "user"}, "roleRef": role, "subjects": subjects}
    cluster.create("rolebindings", binding)
    token = cluster.plane.token_of("user", namespace)
    return cluster.plane.write_kubeconfig("user", {"token": token})


def dashboard_advice(cluster):
    eventually(lambda: (cluster.status() or {}).get("server", {}).get("dashboard"))
    return giveway("dashboard", "--kubeconfig", cluster.plane.kubeconfig).stderr


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with real_node.cluster_of_one_node(folder, gpus=2) as cluster, Postgres() as postgres:
        real_node.load_image(folder / "giveway.tar")
        cluster.plane.start_kube_scheduler()
        cluster.plane.helm("uninstall", "giveway", "--wait")
        restricted = {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.api.patch(path_of("namespaces", name=HOME), {"metadata": restricted})
        release = Release(cluster)
        try:
            story_of_a_stop_during_the_start(cluster)
            story_of_the_first_install(cluster, release)
            story_of_asking_the_shadow(cluster, release)
            story_of_one_replica(cluster, release)
            story_of_two_replicas(cluster, release, postgres.new_database())
            story_of_a_users_job(cluster, release)
        finally:
            print(release.kubectl("get", "pods", "--all-namespaces"))
            print(release.kubectl("logs", "--selector=app.kubernetes.io/name=giveway", "--tail=40"))
