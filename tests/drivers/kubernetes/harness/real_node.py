"""This runs a real kubelet and containerd, only as the first process of private namespaces."""

import contextlib
import hashlib
import io
import json
import os
import platform
import resource
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.cluster import Cluster
from tests.drivers.kubernetes.harness.control_plane import API_SERVICE, BINARIES, ControlPlane
from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.support import ROOT, eventually, free_port, lacking

IMAGE = "test.invalid/busybox:1"
NODE = "localhost"
ADDRESS = "192.0.2.1"
_UNSHARE = "unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc"
_SOCKET = "/run/containerd/containerd.sock"
_POD_ADDRESSES = "198.51.100.0/24"
_NETWORK_PLUGINS = Path("/usr/lib/cni")
_PROGRAMS = ("containerd", "ctr", "runc", "busybox", "ip", "socat")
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


def need(*programs):
    """Skip the test unless this machine can run a node, and has these programs too."""
    missing = [name for name in (*_PROGRAMS, *programs) if not shutil.which(name)]
    missing += [str(p) for p in (BINARIES / "kubelet", _NETWORK_PLUGINS / "ptp") if not p.exists()]
    if missing:
        lacking(f"{', '.join(missing)}. docs/development.md names the packages")
    if os.geteuid() or subprocess.run([*_UNSHARE.split(), "true"]).returncode:
        lacking("root, with the right to make namespaces")


def run_privately(module, folder):
    """Run a module as the first process of new namespaces, with which all that it starts ends."""
    # Tests that overlap share the parent, and the last one removes it. That fails while it is used.
    before = {path for path in _cgroups() if path.name != "k8s.io"}
    try:
        done = subprocess.run([*_UNSHARE.split(), sys.executable, "-m", module, folder], cwd=ROOT)
    finally:
        for path in sorted(_cgroups() - before, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir()
    assert done.returncode == 0, f"the story failed. The programs logged to {folder}"


@contextlib.contextmanager
def cluster_of_one_node(folder, gpus):
    _isolate(folder)
    flags = [f"--kubelet-client-{part}=to-kubelet.pem" for part in ("certificate", "key")]
    plane = ControlPlane(folder, api_flags=flags)
    identity = plane.authority.issue_cert(
        "api", common_name="api", organization_name="system:masters"
    )
    identity.private_key_and_cert_chain_pem.write_to_path(folder / "to-kubelet.pem")
    with plane:
        # No kube-proxy runs, so the address at which pods look for the API server is the node's.
        offer_to_pods(plane.port, at=(API_SERVICE, 443))
        cluster = Cluster(plane, folder)
        cluster.kubelets.stop()
        _start_node(plane, gpus)
        yield cluster


def offer_to_pods(port, at):
    """Relay an address of the node to a server on its loopback."""
    assert os.getpid() == 1, "the relay ends only with the namespaces"
    address, its_port = at
    listen = f"TCP-LISTEN:{its_port},bind={address},fork,nodelay,backlog=128"
    subprocess.Popen(["socat", listen, f"TCP:127.0.0.1:{port},nodelay"], stderr=subprocess.DEVNULL)


def load_image(archive):
    _run("ctr", "-n", "k8s.io", "images", "import", archive)


def send_signal(pod, name):
    """Signal the first process of a pod's container from outside, which it cannot ignore."""
    _run("ctr", "-n", "k8s.io", "tasks", "kill", f"--signal={name}", _container_of(pod))


def remove_container(plane, pod):
    """Remove a pod's container as its kubelet would, before a reader of its log sees it exit."""
    assert os.getpid() == 1, "only in these namespaces is the socket that of our own containerd"
    # This is a request of the CRI, in gRPC's frame. Its first and only field is the id.
    container = _container_of(pod).encode()
    message = bytes([0x0A, len(container)]) + container
    frame = len(message).to_bytes(5) + message
    command = ["curl", "-sS", "--http2-prior-knowledge", "--unix-socket", _SOCKET, "--include"]
    command += ["--header", "Content-Type: application/grpc", "--data-binary", "@-"]
    command.append("http://localhost/runtime.v1.RuntimeService/RemoveContainer")
    kubelet = plane.process_of("kubelet")
    kubelet.send_signal(signal.SIGSTOP)
    try:
        answer = subprocess.run(command, input=frame, stdout=subprocess.PIPE, check=True).stdout
    finally:
        kubelet.send_signal(signal.SIGCONT)
    assert b"grpc-status: 0" in answer, answer


def _container_of(pod):
    return pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]


def _isolate(folder):
    assert os.getpid() == 1, "this changes mounts, so it must have namespaces of its own"
    for place in ("/run", "/var/log", "/var/lib"):
        _run("mount", "-t", "tmpfs", "tmpfs", place)
    # The kubelet would set these for the whole machine.
    for setting in (Path("/proc/sys", name) for name in _KERNEL_SETTINGS):
        if setting.exists():
            (folder / setting.name).write_text(setting.read_text())
            _run("mount", "--bind", folder / setting.name, setting)
    _run("ip", "link", "set", "lo", "up")
    for address in (ADDRESS, API_SERVICE):
        _run("ip", "address", "add", f"{address}/32", "dev", "lo")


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
    addresses = {"type": "host-local", "subnet": _POD_ADDRESSES, "routes": [{"dst": "0.0.0.0/0"}]}
    plugins = [{"type": "ptp", "ipam": addresses}]
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": plugins}
    (folder / "cni/pods.conflist").write_text(json.dumps(network))
    (folder / "containerd.toml").write_text(
        f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{IMAGE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni.bin_dir = "{_NETWORK_PLUGINS}"
        cni.conf_dir = "{folder}/cni"
        """
    )
    plane.run(shutil.which("containerd"), "--config=containerd.toml")
    eventually(Path(_SOCKET).exists, "containerd")
    (folder / "image.tar").write_bytes(_image())
    load_image(folder / "image.tar")


def _start_node(plane, gpus):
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
        "resolvConf": "",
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
    identity = [f"--hostname-override={NODE}", f"--node-ip={ADDRESS}"]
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


def _cgroups():
    """Those of runc's containers, which outlive the namespaces."""
    root = Path("/sys/fs/cgroup")
    return {
        *root.glob("k8s.io"),
        *root.glob("*/k8s.io"),
        *root.glob("k8s.io/*/"),
        *root.glob("*/k8s.io/*/"),
    }
