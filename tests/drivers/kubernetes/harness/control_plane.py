"""This module runs etcd, kube-apiserver and kube-controller-manager, with our chart installed."""

import contextlib
import http.client
import json
import os
import secrets
import subprocess
from pathlib import Path

import trustme

from tests.drivers.kubernetes.harness.client import Client, Refused, path_of
from tests.support import ROOT, eventually, free_port

CHART = ROOT / "deploy/helm/giveway"
HOME = "giveway-system"
API_SERVICE = "10.96.0.1"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "helm")
BINARIES = Path(os.environ.get("KUBEBUILDER_ASSETS") or ROOT / ".venv/kubernetes/bin")
# The programs share the tests' few cores, so they trade memory for CPU time, and do not spin.
_FRUGAL = {"GOGC": "400", "GOMAXPROCS": "1"}


def missing_programs():
    return [name for name in PROGRAMS if not (BINARIES / name).exists()]


class ControlPlane:
    """A ControlPlane runs the programs, with their files and logs in a folder.

    A benchmark turns `frugal` off, to run them as they are run in a real cluster.
    The feature `gates` are given to each of Kubernetes' programs.
    """

    def __init__(self, folder, *, frugal=True, api_flags=(), gates=None):
        self.api_flags = api_flags
        switches = ",".join(f"{gate}={json.dumps(is_on)}" for gate, is_on in (gates or {}).items())
        self._gate_flags = [f"--feature-gates={switches}"] if gates else []
        self._frugal = frugal
        self._environment = os.environ | (_FRUGAL if frugal else {})
        self.folder = folder
        self.port = free_port()
        self._etcd = f"http://127.0.0.1:{free_port()}"
        self._processes = {}
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(folder / "ca.crt")
        self.certificate = self.authority.issue_cert("127.0.0.1", "localhost", API_SERVICE)
        self.certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
        self.certificate.private_key_pem.write_to_path(folder / "tls.key")
        token = secrets.token_hex()
        (folder / "tokens.csv").write_text(f'{token},admin,admin,"system:masters"\n')
        self.api = self.client(token)
        self.kubeconfig = self.write_kubeconfig("admin", {"token": token})

    def client(self, token):
        return Client(self.port, self.folder / "ca.crt", token)

    def write_kubeconfig(self, name, user, **cluster):
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": "ca.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server | cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return path

    def token_of(self, account="giveway", namespace=HOME, **spec):
        path = path_of("serviceaccounts", namespace, account) + "/token"
        return self.api.call("POST", path, {"spec": spec})["status"]["token"]

    def run(self, program, *words):
        with (self.folder / f"{Path(program).name}.log").open("a") as log:
            self._processes[program] = subprocess.Popen(
                [BINARIES / program, *words],
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=self._environment,
            )
        return self._processes[program]

    def process_of(self, program):
        return self._processes[program]

    def end(self, program):
        process = self._processes.pop(program)
        process.kill()
        process.wait()

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for program in list(self._processes):
            self.end(program)

    def _start(self):
        peer = f"http://127.0.0.1:{free_port()}"
        self.run(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            f"--unsafe-no-fsync={self._frugal}",
        )
        self.start_api_server()
        self.run(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            "--bind-address=127.0.0.1",
            "--leader-elect=false",
            "--service-account-private-key-file=tls.key",
            "--root-ca-file=ca.crt",
            "--flex-volume-plugin-dir=flex",
            "--pvclaimbinder-sync-period=1s",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
            "--controllers=*,-node-lifecycle-controller",
            *self._gate_flags,
        )
        self.install_chart()

    def start_api_server(self):
        process = self.run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--client-ca-file=ca.crt",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://127.0.0.1:{self.port}",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--kubelet-preferred-address-types=Hostname",
            f"--enable-priority-and-fairness={not self._frugal}",
            *self._gate_flags,
            *self.api_flags,
        )

        def is_ready():
            assert process.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
            with contextlib.suppress(OSError, Refused, http.client.HTTPException):
                return self.api.get("/readyz")

        eventually(is_ready, "the API server")

    def start_kube_scheduler(self):
        """With its rate limit lifted."""
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig), "qps": 5000, "burst": 5000},
            "leaderElection": {"leaderElect": False},
        }
        (self.folder / "scheduler.json").write_text(json.dumps(config))
        words = ["--config=scheduler.json", "--secure-port=0", "--bind-address=127.0.0.1"]
        return self.run("kube-scheduler", *words, *self._gate_flags)

    def helm(self, *words):
        places = {f"HELM_{what}_HOME": str(self.folder) for what in ("CACHE", "CONFIG", "DATA")}
        command = [BINARIES / "helm", f"--kubeconfig={self.kubeconfig}", f"--namespace={HOME}"]
        done = subprocess.run(
            [*command, *words], env=self._environment | places, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def install_chart(self, **values):
        """With no replica, since the tests run the scheduler as a process, with its account."""
        (self.folder / "values.json").write_text(json.dumps({"replicas": 0} | values))
        words = ["--install", "--create-namespace", "--values", self.folder / "values.json"]
        self.helm("upgrade", "giveway", CHART, *words)
