"""The shipped example Job, in real containers. The GPU is a number patched into the node."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.kubernetes import real_node
from tests.kubernetes.client import path_of
from tests.kubernetes.control_plane import BINARIES, ControlPlane
from tests.kubernetes.harness import Cluster
from tests.kubernetes.manifests import container
from tests.support import ROOT, eventually, lacking


@pytest.mark.usefixtures("programs")
def test_container_gets_notice_saves_gives_way_and_resumes(tmp_path):
    missing = [p for p in ("containerd", "ctr", "runc", "busybox", "ip") if not shutil.which(p)]
    if missing or not (BINARIES / "kubelet").exists():
        lacking(f"{', '.join(missing) or 'kubelet'} (Debian: containerd busybox-static iproute2)")
    if os.geteuid() or subprocess.run([*real_node.UNSHARE.split(), "true"]).returncode:
        lacking("root, with the right to make namespaces")
    before = real_node.cgroups()

    try:
        story = [sys.executable, "-m", __name__, tmp_path]
        done = subprocess.run([*real_node.UNSHARE.split(), *story], cwd=ROOT)
    finally:
        real_node.remove_cgroups(real_node.cgroups() - before)

    assert done.returncode == 0, (tmp_path / "kubelet.log").read_text()[-3000:]
    lines = (tmp_path / "work/log").read_text().splitlines()
    [saved] = [line for line in lines if line.startswith("saved")]
    assert "urgent, which is protected" in saved
    assert 0 < lines.index(saved) < len(lines) - 1
    lines.remove(saved)
    assert lines == [f"step {n}" for n in range(1, len(lines) + 1)]


def tell_story(cluster, work):
    def log():
        return (work / "log").read_text() if (work / "log").exists() else ""

    job = YAML(typ="safe").load(ROOT / "examples/kubernetes/job.yaml")
    spec = job["spec"]["template"]["spec"]
    spec["containers"][0]["image"], spec["hostNetwork"] = real_node.IMAGE, True
    spec["volumes"][1] = {"name": "work", "hostPath": {"path": str(work)}}
    cluster.create("jobs", job)
    eventually(lambda: "step 2" in log(), "the first steps")

    main = container(gpus=1, command=["sleep", "1"]) | {"image": real_node.IMAGE}
    fields = {"containers": [main], "hostNetwork": True, "restartPolicy": "Never"}
    urgent = cluster.submit("urgent", priorityClassName="giveway-critical", **fields)

    # Had it been bound before the victim was gone, the kubelet would have rejected it.
    eventually(lambda: urgent.read()["status"]["phase"] in ("Succeeded", "Failed"))
    assert urgent.read()["status"]["phase"] == "Succeeded", urgent.read()["status"]
    eventually(lambda: "step" in log().partition("saved")[2], "the job to resume")
    (work / "enough").touch()
    path = path_of("jobs", cluster.namespace(), "sweep")
    eventually(lambda: cluster.api.get(path)["status"].get("completionTime"), "the job to end")
    assert not cluster.api.get(path)["status"].get("failed")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "work").mkdir()
    real_node.isolate(folder)
    with ControlPlane(folder) as plane:
        real_node.start_node(plane, gpus=1)
        cluster = Cluster(plane, folder).set_policy(preemption={"grace": 10})
        cluster.kubelets.stop()
        cluster.serve()
        tell_story(cluster, folder / "work")
