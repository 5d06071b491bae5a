"""The shipped example Jobs run in real containers. The GPU is a number patched into the node."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.checkpoint.runs import EXAMPLES, HERE, ON_THE_CPU, need, outside_giveway, story
from tests.drivers.kubernetes.harness import real_node
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.manifests import container
from tests.support import ROOT, eventually, free_port

TRAINING = [EXAMPLES / "train_pytorch.py", 1]


@pytest.mark.usefixtures("programs")
@pytest.mark.slow
def test_container_gets_notice_saves_gives_way_and_resumes(tmp_path):
    real_node.need()
    need("torch")
    undisturbed = outside_giveway(tmp_path / "alone", *TRAINING)

    real_node.run_privately(__name__, tmp_path)

    lines = (tmp_path / "work/log").read_text().splitlines()
    [saved] = [line for line in lines if line.startswith("saved")]
    assert "urgent, which is protected" in saved
    assert 0 < lines.index(saved) < len(lines) - 1
    lines.remove(saved)
    assert lines == [f"step {n}" for n in range(1, len(lines) + 1)]

    assert story((tmp_path / "work/train.log").read_text()) == story(undisturbed.stdout)


def preempt(cluster, name):
    main = container(gpus=1, command=["sleep", "1"]) | {"image": real_node.IMAGE}
    fields = {"containers": [main], "restartPolicy": "Never"}
    urgent = cluster.submit(name, priorityClassName="giveway-critical", **fields)

    # Had it been bound before the victim was gone, the kubelet would have rejected it.
    eventually(lambda: urgent.read()["status"]["phase"] in ("Succeeded", "Failed"))
    assert urgent.read()["status"]["phase"] == "Succeeded", urgent.read()["status"]


def completes_with_no_failure(cluster, name):
    path = path_of("jobs", cluster.namespace(), name)
    eventually(lambda: cluster.api.get(path)["status"].get("completionTime"), "the job to end")
    assert not cluster.api.get(path)["status"].get("failed")


def story_of_the_library(cluster, work):
    """The image has no Python, so this machine's is mounted in it."""
    job = YAML(typ="safe").load(ROOT / "examples/kubernetes/train.yaml")
    spec = job["spec"]["template"]["spec"]
    [main] = spec["containers"]
    words = [sys.executable, HERE / "paced.py", 5, *TRAINING]
    script = f"exec {shlex.join(map(str, words))} >> /checkpoints/train.log 2>&1"
    main |= {"image": real_node.IMAGE, "command": ["sh", "-c", script]}
    # The checkout may be under the example's mount.
    main["volumeMounts"][0]["mountPath"] = "/checkpoints"
    main["env"][0]["value"] = "/checkpoints/t"
    settings = ON_THE_CPU | {"PYTHONUNBUFFERED": "1", "USER": "test"}
    main["env"] += [{"name": name, "value": value} for name, value in settings.items()]
    spec["volumes"][0] = {"name": "work", "hostPath": {"path": str(work)}}
    borrowed = {"/usr", "/lib", "/lib64", sys.base_prefix, sys.prefix, str(ROOT)}
    borrowed |= {path for path in sys.path if path.endswith("site-packages")}
    for number, path in enumerate(filter(os.path.exists, sorted(borrowed))):
        spec["volumes"].append({"name": f"v{number}", "hostPath": {"path": path}})
        main["volumeMounts"].append({"name": f"v{number}", "mountPath": path, "readOnly": True})
    cluster.create("jobs", job)
    log = work / "train.log"
    eventually(lambda: log.exists() and "holding" in log.read_text(), log.read_text)

    preempt(cluster, "urgent-too")

    completes_with_no_failure(cluster, "train")


def story_of_the_shell(cluster, work):
    def log():
        return (work / "log").read_text() if (work / "log").exists() else ""

    job = YAML(typ="safe").load(ROOT / "examples/kubernetes/job.yaml")
    spec = job["spec"]["template"]["spec"]
    spec["containers"][0]["image"] = real_node.IMAGE
    spec["volumes"][1] = {"name": "work", "hostPath": {"path": str(work)}}
    cluster.create("jobs", job)
    eventually(lambda: "step 2" in log(), "the first steps")

    preempt(cluster, "urgent")

    eventually(lambda: "step" in log().partition("saved")[2], "the job to resume")
    (work / "enough").touch()
    completes_with_no_failure(cluster, "sweep")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "work").mkdir()
    with real_node.cluster_of_one_node(folder, gpus=1) as cluster:
        cluster.set_policy(preemption={"grace": 10})
        scheduler = cluster.serve(f"--reports={real_node.ADDRESS}:{free_port()}")
        story_of_the_shell(cluster, folder / "work")
        cluster.set_policy(preemption={"grace": "1h"})
        scheduler.says("applied the changed policy")
        story_of_the_library(cluster, folder / "work")
