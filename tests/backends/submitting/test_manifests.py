"""Every option of `run` reaches the manifest or is refused by name, and a template adds more."""

import json
import re

import pytest
from ruamel.yaml import YAML

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.submitting.pod_template import read_template
from giveway._backends.kubernetes.submitting.sizing import size_of
from giveway._cli.main import main, parser_of
from giveway._kube.translate.shares.means import Means
from giveway._model.resources import SharingMode
from giveway._protocol.errors import UserError

WORKS = {
    "--gpus 2": "nvidia.com/gpu: 2",
    "--gpus 2x0.25": 'gpu-fraction: "0.25"',
    "--gpu-memory 10G": 'gpu-memory: "10240M"',
    "--isolated": 'isolated: "true"',
    "--mig 1g.10gb": 'mig: "1g.10gb"',
    "--gpu-model H100,A100": 'gpu-model: "H100,A100"',
    "--cpus 0.5": 'cpu: "500m"',
    "--memory 2G": 'memory: "2048Mi"',
    "--tier critical": "priorityClassName: giveway-critical",
    "--team vision": "team: vision",
    "--name 3D": "name: job-3d-",
    "--checkpoint 30m": 'checkpoint: "1800s"',
    "--grace 2m": "terminationGracePeriodSeconds: 120",
    "--grace 0": 'grace: "0s"',
    "--time-limit 100s": 'time-limit: "100s"',
    "--serving": 'serving: "true"',
    "--checkpoint-dir runs/{name} --volume w": "value: /mnt/w/runs/true",
    "--checkpoint-dir /runs --array 7": "value: /runs/7",
    "--env A=17": 'value: "17"',
    "--image other": "image: other",
    "--nodes 3": "parallelism: 3",
    "--volume data:/data:ro": "readOnly: true",
    "--job-namespace other": "namespace: other",
    "--array 3-4%1": 'at-once: "1"',
    "--each a=b": "name: GIVEWAY_VALUE_A",
    "--at-once 2 --array 1-3": 'at-once: "2"',
    "--after a,default/b.1-3": 'after: "a b.1-3"',
    "--after-any a": "after-any: a",
    "--begin 2040-01-01T08:00Z": 'begin: "2040-01-01T08:00:00Z"',
    "--deadline +2h": "deadline: ",
    "--escalate critical --deadline +2h": "escalate: critical",
    "--retries 3": "backoffLimit: 3",
    "--requeue-at-limit": "at-limit: requeue",
    "--no-requeue": "at-preemption: end",
}
REFUSED = {
    "--interactive": "-it does not work on Kubernetes",
    "--sbatch job.sh": "--sbatch does not work on Kubernetes",
    "--gpus 0.5 --isolated": "a share in --gpus cannot go with",
    "--gpus 2-4": "a range in --gpus does not work",
    "--signal USR1 --checkpoint on-notice": "--signal does not work",
    "--no-requeue --requeue-at-limit": "cannot go together",
    "--output log": "--output does not work",
    "--on-exit true": "--on-exit does not work",
    "--local": "--local and --kubeconfig cannot go together",
    "--pod-template nowhere": "cannot read the pod template nowhere",
    "--gpus 3 --nodes 2": "3 GPUs cannot be divided equally among 2 nodes",
    "--gpus 0 --isolated": "--gpus 0 asks for no GPU",
    "--gpus 2 --mig 1g.10gb": "only one MIG slice",
    "--array 0-1000": "at most 1,000 tasks, and this one has 1,001",
    "--at-once 2": "--at-once is for a sweep",
    "--after other/a": "its own namespace, default",
    "--checkpoint often": "not a way to checkpoint",
    "--checkpoint-dir runs": "Add --volume",
    "--volume /home/me:/work": "is not a PersistentVolumeClaim's name",
    "--env GIVEWAY_TASK=1": "is for Giveway to set",
    "--env A=\udcff": "is not UTF-8",
}
TEMPLATE = """
apiVersion: v1
kind: Pod
metadata:
  creationTimestamp: null
  labels: {app: train, giveway.dev/tier: experiment, giveway.dev/team: vision}
spec:
  tolerations: [{key: gpu, operator: Exists}]
  containers:
    - name: trainer
      image: lab/train
      env: [{name: RUN, value: run-$(GIVEWAY_JOB_ID)}, {name: A, value: old}]
      resources: {limits: {amd.com/gpu: 4, rdma/ib: 1}}
      volumeMounts: [{name: home, mountPath: /home}]
    - {name: helper, image: lab/helper, command: [help]}
  volumes:
    - {name: home, persistentVolumeClaim: {claimName: home}}
    - {name: key, secret: {secretName: key, defaultMode: 0400}}
"""


@pytest.fixture
def run(file, capsys, monkeypatch):
    """Return a function that prints a manifest, for a cluster that does not answer."""

    def no_answer(*_, **__):
        raise UserError("no answer")

    monkeypatch.setattr(Cluster, "call", no_answer)
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://cluster.invalid"}}],
    }
    path = file(json.dumps(kubeconfig), "kubeconfig")

    def run(*words):
        code = main(["run", "--kubeconfig", path, "--manifest", *words, "--", "true"])
        printed = capsys.readouterr()
        assert (code, bool(printed.out)) in ((0, True), (2, False))
        return printed.err if code else printed.out

    return run


def test_every_option_works_or_is_refused_by_name(run):
    plain = run("--image", "i")
    for options, effect in WORKS.items():
        assert effect in run("--image", "i", *options.split())
        assert effect not in plain
    for options, message in REFUSED.items():
        assert re.fullmatch(
            f"giveway: .*{re.escape(message)}.*\n", run("--image=i", *options.split())
        )

    tried = {options.split()[0] for options in WORKS | REFUSED}
    of_the_command = {"--help", "--detach", "--dry-run", "--manifest"}
    of_the_cluster = {"--kubernetes", "--kubeconfig", "--context", "--namespace", "--slurm"}
    known = {action.option_strings[-1] for action in parser_of("run")._actions[:-1]}
    assert known == tried | of_the_command | of_the_cluster
    assert "needs an image" in run()


def test_options_are_laid_over_a_template(run, file, monkeypatch):
    monkeypatch.setenv(
        "GIVEWAY_POD_TEMPLATE", file(TEMPLATE.replace("\n", "\r\n").encode("utf-16"))
    )

    text = run("--tier", "standard", "--env", "A=new", "--nodes", "2", "--volume", "home:/again:ro")

    job, _ = YAML(typ="safe").load_all(text)
    keys = job["metadata"]["annotations"]
    assert (keys["giveway.dev/tier"], keys["giveway.dev/team"]) == ("standard", "vision")
    assert job["spec"]["template"]["metadata"] == {"labels": {"app": "train"}}
    pod = job["spec"]["template"]["spec"]
    trainer, helper = pod["containers"]
    assert pod["tolerations"] == [{"key": "gpu", "operator": "Exists"}]
    assert helper == {"name": "helper", "image": "lab/helper", "command": ["help"]}
    assert trainer["resources"] == {"limits": {"rdma/ib": 1, "amd.com/gpu": 4}}
    variables = {entry["name"]: entry.get("value") for entry in trainer["env"]}
    assert list(variables.items())[-2:] == [("RUN", "run-$(GIVEWAY_JOB_ID)"), ("A", "new")]
    assert variables["GIVEWAY_CHECKPOINT_DIR"] == f"/home/giveway/{job['metadata']['name']}"
    assert [each["name"] for each in trainer["volumeMounts"][:2]] == ["home", "home"]
    assert pod["volumes"][1]["secret"]["defaultMode"] == 0o400


def test_an_option_raises_a_templates_limit_that_is_below_it(run, file):
    only_a_spec = file("containers: [{image: i, resources: {limits: {cpu: 4, memory: 16Gi}}}]")

    text = run("--pod-template", only_a_spec, "--cpus", "2", "--memory", "32G", "--gpus", "0")

    [container] = YAML(typ="safe").load(text)["spec"]["template"]["spec"]["containers"]
    assert container["resources"] == {
        "limits": {"cpu": 4, "memory": "32768Mi"},
        "requests": {"cpu": "2000m", "memory": "32768Mi"},
    }


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "this is not a pod template"),
        ("spec:\n  hostIPC:\xa0true", "line 2 has a space that does not break"),
        ("```yaml\nspec: {}\n```", "line 1 has a fence of Markdown"),
        ("kind: Service", "its kind is 'Service'"),
        ("containers: [{env: [{name: THREADS, value: 8}]}]", "around the value of 'THREADS'"),
        ("template: {spec: {nodeName: n0}}", "would pass by the queue"),
        ("kind: Job", "Keep only what is under its spec.template"),
        ("metadata: {labels: {version: 1}}", "put quotes around the value of 'version'"),
        ("spec: {}\ntolerations: []", "a Pod has no 'tolerations' at its top"),
        ("spec:\n\ta: 1", "line 2: this is not valid YAML"),
        (
            "spec: {containers: {name: a}}",
            "Expected `array`, got `object` - at `$.spec.containers`",
        ),
        ("spec: {schedulerName: other}", "spec.schedulerName has to be giveway"),
        ("spec: {nodeName: n0}", "would pass by the queue"),
        ("spec: {containers: [{args: [a]}]}", "Leave out its args"),
        ("spec: {containers: [{env: [{name: GIVEWAY_CHECKPOINT_DIR}]}]}", "which is Giveway's"),
        ("a: " + "b" * 300_000, "256 KiB at most"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_template_is_refused_with_its_cause(run, file, template, message):
    assert message in run("--image", "i", "--pod-template", file(template))


def offer(model, node_sizes, resource="nvidia.com/gpu", part=None, memory=81920):
    """Return what the scheduler publishes of one kind of device."""
    return {
        "model": model,
        "slice": part,
        "devices": 1,
        "gpus": memory / 81920,
        "resource": resource,
        "node_sizes": [{"devices": size, "nodes": count} for size, count in node_sizes.items()],
        "memory_mib": memory,
    }


def means_of(entry):
    profile = (entry["slice"] or "").partition("MIG ")[2]
    mode = "mig" if profile else "replica" if entry["slice"] else "whole"
    most = max(each["devices"] for each in entry["node_sizes"])
    size = round(entry["gpus"] * 1000)
    return Means(
        entry["resource"],
        SharingMode(mode),
        size,
        entry["memory_mib"],
        most,
        profile,
        entry["model"],
    )


MIXED = [
    offer("NVIDIA-H100", {8: 2}),
    offer("NVIDIA-A100", {4: 6}),
    offer("NVIDIA-T4", {32: 1}, part="replica", memory=2048),
    offer("NVIDIA-A100", {7: 1}, "nvidia.com/mig-1g.10gb", "MIG 1g.10gb", 9728),
    offer("NVIDIA-A100", {2: 1}, "nvidia.com/mig-3g.40gb", "MIG 3g.40gb", 40192),
]


@pytest.mark.parametrize(
    ("asked", "supply", "size", "warning"),
    [
        ({"gpus": 8}, MIXED, (1, 8, "nvidia.com/gpu"), None),
        ({"gpus": 16}, MIXED, (2, 8, "nvidia.com/gpu"), None),
        ({"gpus": 12}, MIXED, (2, 6, "nvidia.com/gpu"), None),
        ({"gpus": 16, "gpu_models": ["a100"]}, MIXED, (4, 4, "nvidia.com/gpu"), None),
        ({"gpus": 32}, MIXED, (8, 4, "nvidia.com/gpu"), "are equal and have to fit"),
        ({"gpus": 64}, MIXED, (8, 8, "nvidia.com/gpu"), "waits until it grows"),
        ({"gpus": 16, "nodes": 1}, MIXED, (1, 16, "nvidia.com/gpu"), "waits until it grows"),
        ({"gpus": 16}, [], (2, 8, "nvidia.com/gpu"), "is not known"),
        ({"mig": "3g.40gb"}, MIXED, (1, 1, "nvidia.com/mig-3g.40gb"), None),
        ({"gpu_memory": 1024}, MIXED, (1, 1, "nvidia.com/gpu"), None),
        ({"gpu_memory": 1024, "isolated": True}, MIXED, (1, 1, "nvidia.com/mig-1g.10gb"), None),
        ({"gpu_memory": 10240}, MIXED, (1, 1, "nvidia.com/mig-3g.40gb"), None),
        ({"gpus": 1, "gpu_share": 250}, MIXED, (1, 1, "nvidia.com/mig-3g.40gb"), None),
        ({"gpus": 1, "gpu_share": 900}, MIXED, (1, 1, "nvidia.com/gpu"), "is a whole card"),
        ({"gpus": 1, "gpu_share": 900}, MIXED[2:], (1, 1, "nvidia.com/gpu"), "no GPU that large"),
        ({"gpu_models": ["NVIDIA-T44"]}, MIXED, (1, 1, "nvidia.com/gpu"), "mean 'NVIDIA-T4'?"),
        ({"mig": "2g.20gb"}, MIXED, (1, 1, "nvidia.com/gpu"), "no slice that is MIG 2g.20gb"),
        ({"gpu_memory": 102400}, MIXED, (1, 1, "nvidia.com/gpu"), "known to have 100 GiB"),
        ({"gpus": 2}, [offer("MI300X", {8: 1}, "amd.com/gpu")], (1, 2, "amd.com/gpu"), None),
    ],
)
def test_a_job_is_the_fewest_equal_pods_that_fit(asked, supply, size, warning):
    warnings = []

    means = list(map(means_of, supply))

    assert (
        size_of(JobSpec(["true"], **asked), read_template(None), supply, means, warnings)[:3]
        == size
    )
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_a_claim_beside_a_templates_own_is_not_added_in_silence(file):
    template = read_template(str(file("resourceClaims: [{name: own, resourceClaimName: c}]")))
    means = [Means("", SharingMode.WHOLE, 1000, 81920, 8, "", "H100", "cards", "gpu.nvidia.com")]
    warnings = []

    [choice] = size_of(JobSpec(["true"]), template, [], means, warnings).choices

    assert choice.device_class_name == "cards"
    assert ["add --gpus 0" in each for each in warnings] == [True]
    assert not size_of(JobSpec(["true"], gpus=0), template, [], means, []).choices
