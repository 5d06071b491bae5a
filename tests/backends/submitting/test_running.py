"""`run --kubernetes` makes Jobs that Giveway runs, for a user with rights in one namespace."""

import json
import signal
import subprocess

import pytest

from tests.backends.submitting.researcher import RIGHTS, Researcher, invocation_of, serve, start
from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.client import Refused, path_of
from tests.drivers.kubernetes.harness.control_plane import BINARIES
from tests.processes import start_giveway
from tests.support import assert_refused, eventually, free_port

AWKWARD = ["$(GIVEWAY_GPUS)", "$$", "$$(HOME) $$$ $", "{id} {x}", "a\nb 'c' é", "on", "0400"]
ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has {total.item()}\\n", end="")
dist.destroy_process_group()
"""


def keys_of(job):
    annotations = job["metadata"]["annotations"].items()
    return {key.removeprefix("giveway.dev/"): value for key, value in annotations}


def test_a_gang_a_sweep_and_what_the_cluster_refuses(cluster, ann, file):
    serve(cluster)
    with pytest.raises(Refused, match="403"):
        ann.api.items("nodes")
    cluster.create("persistentvolumeclaims", manifests.claim("work", mode="ReadWriteMany"))
    cluster.create("persistentvolumes", manifests.volume("shared", mode="ReadWriteMany"), None)

    # What is refused leaves nothing behind, whoever refuses it.
    def attempt(*words):
        return ann.attempt("-d", "--image", "train:1", *words, "--", "true")

    no_tier = attempt("--tier", "critcal")
    assert_refused(no_tier, "--tier: ")
    assert no_tier.stderr.endswith("Did you mean 'critical'?\n")
    assert_refused(attempt("--after", "nothing"), "no Job or sweep", "/nothing to wait for")
    assert_refused(attempt("--volume", "wrok"), "has no PersistentVolumeClaim wrok")
    misspelt = file("spec: {nodeSelecter: {a: b}}")
    assert_refused(attempt("--pod-template", misspelt), "unknown field", "nodeSelecter")
    no_claim = file("volumes: [{name: w, persistentVolumeClaim: {claimName: wrok}}]")
    assert_refused(attempt("--pod-template", no_claim), "the pod template: ", "Claim wrok")
    no_key = file("metadata: {labels: {giveway.dev/teir: critical}}")
    assert "Did you mean 'tier'?" in attempt("--pod-template", no_key, "--dry-run").stderr
    assert not ann.jobs()

    name = ann.run(
        *("--gpus", 8, "--tier", "experiment", "--checkpoint", "on-notice", "--time-limit", "2h"),
        *("--volume", "work:/work", "--retries", 2, "--env", f"TEXT={' '.join(AWKWARD)}"),
        *("--", "sh", "-c", 'printf "%s|" "$TEXT" "$@"', "train.py", *AWKWARD),
    )

    assert ann.warnings == ""
    pods = [pod.runs() for pod in ann.pods_of(name, 2)]
    assert {pod.node for pod in pods} == {"n0", "n1"}
    for rank, pod in enumerate(pods):
        assert pod.record["gang"]
        assert pod.read()["spec"]["priorityClassName"] == "giveway-experiment"
        command, variables = invocation_of(pod.read())
        output, _ = start(command, variables).communicate()
        assert output == "".join(f"{text}|" for text in [" ".join(AWKWARD), *AWKWARD])
        assert (
            variables.items()
            >= {
                "GIVEWAY_JOB_ID": f"{ann.namespace}/{name}",
                "GIVEWAY_ATTEMPT": "1",
                "GIVEWAY_CHECKPOINT_DIR": f"/work/giveway/{name}",
                "PET_NNODES": "2",
                "PET_NPROC_PER_NODE": "4",
                "PET_NODE_RANK": str(rank),
                "PET_MASTER_ADDR": address_of(cluster, pods[0]),
            }.items()
        )
        assert not [text for text in pod.events() if "giveway.dev/" in text]
    [gang] = eventually(lambda: [j for j in cluster.status()["jobs"] if j["state"] == "running"])
    assert (gang["gpus"], gang["tier"], gang["checkpoint"]) == (8, "experiment", "on-notice")
    assert gang["user"] == ann.name

    sweep = ann.run(
        *("--each", "lr=0.1,$(x)", "--each", "seed=1,2", "--at-once", 1, "--name", "Größe 2"),
        *("--after", f"{ann.namespace}/{name}", "--", "echo", "{lr}", "{seed}", "{task}", "{id}"),
    )

    assert sweep.startswith("groe-2-")
    assert set(ann.jobs()) == {name, *(f"{sweep}-{task}" for task in range(1, 5))}
    command, variables = invocation_of(ann.pods_of(f"{sweep}-3")[0].read())
    assert command == ["echo", "$(x)", "1", "3", "{id}"]
    assert (variables["GIVEWAY_TASK"], variables["GIVEWAY_VALUE_LR"]) == ("3", "$(x)")
    keys = keys_of(ann.jobs()[f"{sweep}-3"])
    assert (keys["after"], keys["tasks"], keys["at-once"]) == (name, "1-4", "1")
    assert_refused(attempt("--after-any", f"{sweep}.4-5"), "has no task 5")

    cluster.api.delete(path_of("jobs", ann.namespace, name), propagationPolicy="Background")
    eventually(lambda: not cluster.api.items("services", ann.namespace), "the Service to go too")


def address_of(cluster, pod):
    """Return the name that the cluster's DNS gives a pod, even before it is ready."""
    found = pod.read()
    service = cluster.api.get(path_of("services", pod.namespace, found["spec"]["subdomain"]))
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["publishNotReadyAddresses"]
    assert service["spec"]["selector"].items() <= found["metadata"]["labels"].items()
    return f"{found['spec']['hostname']}.{found['spec']['subdomain']}"


def test_a_dry_run_makes_nothing_and_kubectl_takes_the_manifest(cluster, ann):
    words = ["--image", "train:1", "--gpus", 16, "--", "echo", *AWKWARD]

    checked = ann.attempt("--dry-run", *words)
    printed = ann.attempt("--dry-run", "--manifest", *words)

    assert "a Job of 2 pods with 8 nvidia.com/gpu each" in checked.stdout
    assert "the size of the nodes is not known" in checked.stderr
    assert "no Giveway leads" in checked.stderr
    assert not ann.jobs()
    kubectl = [
        BINARIES / "kubectl",
        f"--kubeconfig={ann.kubeconfig}",
        f"--cache-dir={cluster.folder}",
    ]
    create = [*kubectl, "create", "--validate=false", "--filename=-"]
    subprocess.run(create, input=printed.stdout, text=True, check=True)
    [name] = ann.jobs()
    first, _ = ann.pods_of(name, 2)
    command, variables = invocation_of(first.read())
    assert command == ["echo", *AWKWARD]
    assert variables["MASTER_ADDR"] == address_of(cluster, first)


def test_a_submission_that_fails_half_way_is_taken_back(cluster, ann):
    quota = {"metadata": {"name": "few"}, "spec": {"hard": {"count/jobs.batch": "3"}}}
    cluster.create("resourcequotas", quota)
    used = {"hard": quota["spec"]["hard"], "used": {"count/jobs.batch": "0"}}
    cluster.api.patch(path_of("resourcequotas", ann.namespace, "few") + "/status", {"status": used})
    without_services = Researcher(cluster, "bob", RIGHTS[:1])

    gang = without_services.attempt("-d", "--image", "i", "--nodes", 2, "--", "true")
    sweep = ann.attempt("-d", "--image", "i", "--array", "1-5", "--", "true")

    assert_refused(gang, "refuses the Service", "Ask for that right", exit_code=77)
    assert (sweep.returncode, sweep.stdout) == (2, "")
    assert "exceeded quota" in sweep.stderr
    assert "are deleted again" in sweep.stderr
    assert not ann.jobs()


@pytest.mark.slow
def test_ctrl_c_takes_a_sweep_back(cluster, ann):
    words = ["run", f"--kubeconfig={ann.kubeconfig}", "-d", "--image=i", "--array=1-1000", "true"]
    process = start_giveway(words, stderr=subprocess.PIPE)
    eventually(lambda: len(ann.jobs()) > 1, "some tasks")

    process.send_signal(signal.SIGINT)

    assert process.wait() == 130
    assert not ann.jobs()


@pytest.mark.slow
def test_pods_that_the_cluster_refuses_and_a_tier_without_a_class(cluster, ann, file):
    serve(cluster, tiers={"standard": {}, "spare": {}})
    no_account = file("spec: {serviceAccountName: nobody}")

    refused = ann.attempt("-d", "--image", "i", "--pod-template", no_account, "--", "true")
    name = ann.run("--tier", "spare", "--", "true")

    assert_refused(refused, "the cluster refuses its pods", '"nobody" not found')
    assert list(ann.jobs()) == [name]
    [pod] = ann.pods_of(name)
    eventually(lambda: cluster.job(pod.runs().id).get("tier") == "spare", "its tier to be shown")
    mistaken = ann.attempt("-d", "--image", "i", "--namespace", "default", "--dry-run", "true")
    assert "--job-namespace" in mistaken.stderr


@pytest.mark.slow
def test_a_failure_of_a_whole_gang_uses_one_retry(cluster, ann):
    serve(cluster)
    name = ann.run("--gpus", 8, "--retries", 1, "--", "true")

    for _ in range(2):
        assert "conditions" not in ann.jobs()[name]["status"]
        for pod in [pod.runs() for pod in ann.pods_of(name, 2)]:
            pod.ends("Failed")

    eventually(lambda: '"Failed"' in json.dumps(ann.jobs()[name]["status"]), "the Job to fail")
    assert len(cluster.api.items("pods", ann.namespace)) == 4


@pytest.mark.slow
@pytest.mark.frameworks
def test_torchrun_meets_with_no_options(cluster, ann, tmp_path):
    pytest.importorskip("torch")
    serve(cluster, gpus=2)
    (tmp_path / "train.py").write_text(ALL_REDUCE)
    name = ann.run("--gpus", 4, "--", "torchrun", "train.py")
    pods = [pod.runs() for pod in ann.pods_of(name, 2)]

    # Here both pods are on loopback, where the first one's name and port have to lead.
    moved = {address_of(cluster, pods[0]): "127.0.0.1", "29500": str(free_port())}
    processes = []
    try:
        for pod in reversed(pods):
            command, variables = invocation_of(pod.read())
            variables = {key: moved.get(value, value) for key, value in variables.items()}
            processes.append(start(command, variables | {"GLOO_SOCKET_IFNAME": "lo"}, cwd=tmp_path))
        second, first = (process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()

    for output, ranks in ((first, (0, 1)), (second, (2, 3))):
        for rank in ranks:
            assert f"rank {rank} of 4 has 10" in output
    assert [process.returncode for process in processes] == [0, 0]
