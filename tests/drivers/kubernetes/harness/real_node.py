"""This runs a real kubelet and containerd, only as the first process of private namespaces."""

import contextlib
import hashlib
import io
import json
import os
import platform
import resource
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.support import eventually, free_port

IMAGE = "test.invalid/busybox:1"
NODE = "localhost"
UNSHARE = "unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc"
_SOCKET = "/run/containerd/containerd.sock"
_ADDRESS = "192.0.2.1"
_KERNEL_SETTINGS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
)


def _run(*words):
    subprocess.run(words, check=True)


def isolate(folder):
    assert os.getpid() == 1, "this changes mounts, so it must have namespaces of its own"
    for place in ("/run", "/var/log", "/var/lib"):
        _run("mount", "-t", "tmpfs", "tmpfs", place)
    # The kubelet would set these for the whole machine.
    for setting in (Path("/proc/sys", name) for name in _KERNEL_SETTINGS):
        if setting.exists():
            (folder / setting.name).write_text(setting.read_text())
            _run("mount", "--bind", folder / setting.name, setting)
    _run("ip", "link", "set", "lo", "up")
    _run("ip", "address", "add", f"{_ADDRESS}/32", "dev", "lo")


def _archive(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            entry.mode = 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _image():
    busybox = Path(shutil.which("busybox")).read_bytes()
    layer = _archive({f"bin/{name}": busybox for name in ("sh", "sleep", "cat")})
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": ["/bin/sleep", "100000"], "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    described = {"config.json": config, "manifest.json": manifest}
    return _archive(
        {"layer.tar": layer} | {k: json.dumps(v).encode() for k, v in described.items()}
    )


def _start_containerd(plane):
    folder = plane.folder
    (folder / "cni").mkdir()
    network = {"cniVersion": "0.4.0", "name": "none", "plugins": [{"type": "loopback"}]}
    (folder / "cni/none.conflist").write_text(json.dumps(network))
    (folder / "containerd.toml").write_text(
        f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        containerd.snapshotter = "native"
        cni.conf_dir = "{folder}/cni"
        """
    )
    plane.run(shutil.which("containerd"), "--config=containerd.toml")
    eventually(Path(_SOCKET).exists, "containerd")
    (folder / "image.tar").write_bytes(_image())
    _run("ctr", "-n", "k8s.io", "images", "import", "--snapshotter=native", folder / "image.tar")


def start_node(plane, gpus):
    _start_containerd(plane)
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "port": free_port(),
        "healthzPort": 0,
        "authentication": {"x509": {"clientCAFile": str(plane.folder / "ca.crt")}},
        "containerRuntimeEndpoint": f"unix://{_SOCKET}",
        "volumePluginDir": str(plane.folder / "flex"),
        "makeIPTablesUtilChains": False,
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "nodeStatusUpdateFrequency": "1s",
    }
    (plane.folder / "kubelet.json").write_text(json.dumps(config))
    identity = [f"--hostname-override={NODE}", f"--node-ip={_ADDRESS}"]
    plane.run("kubelet", "--config=kubelet.json", f"--kubeconfig={plane.kubeconfig}", *identity)
    path = path_of("nodes", name=NODE)
    eventually(lambda: plane.api.get(path), "the node")
    plane.api.patch(f"{path}/status", {"status": {"capacity": {GPU: str(gpus)}}})

    def is_ready():
        status = plane.api.get(path)["status"]
        ready = any((c["type"], c["status"]) == ("Ready", "True") for c in status["conditions"])
        return ready and GPU in status["allocatable"]

    eventually(is_ready, "the node to be ready")
    plane.api.patch(path, {"spec": {"taints": None}})


def cgroups():
    """Those of runc's containers, which outlive the namespaces."""
    root = Path("/sys/fs/cgroup")
    return {
        *root.glob("k8s.io"),
        *root.glob("*/k8s.io"),
        *root.glob("k8s.io/*/"),
        *root.glob("*/k8s.io/*/"),
    }


def remove_cgroups(paths):
    for path in sorted(paths, reverse=True):
        with contextlib.suppress(OSError):
            path.rmdir()
