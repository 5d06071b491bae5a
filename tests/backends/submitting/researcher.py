"""This module has a user with rights in one namespace, and runs that user's pods as processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.drivers.kubernetes.harness.client import path_of
from tests.support import eventually, giveway

_RBAC = "rbac.authorization.k8s.io"
RIGHTS = [
    {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["*"]},
    {"apiGroups": [""], "resources": ["services"], "verbs": ["create"]},
    {
        "apiGroups": [""],
        "resources": ["pods", "pods/log", "events", "persistentvolumeclaims"],
        "verbs": ["get", "list", "watch"],
    },
]


class Researcher:
    """A Researcher has a kubeconfig whose context is the team's namespace, and no other rights."""

    def __init__(self, cluster, name="ann", rights=RIGHTS):
        self.cluster = cluster
        self.namespace = namespace = cluster.namespace("a")
        self.name = f"system:serviceaccount:{namespace}:{name}"
        named = {"metadata": {"name": name}}
        cluster.create("serviceaccounts", named)
        cluster.create("roles", named | {"rules": rights})
        binding = {
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        }
        cluster.create("rolebindings", named | binding)
        token = cluster.plane.token_of(name, namespace)
        self.api = cluster.plane.client(token)
        self.kubeconfig = cluster.plane.write_kubeconfig(f"{namespace}-{name}", {"token": token})
        config = json.loads(self.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = namespace
        self.kubeconfig.write_text(json.dumps(config))

    def attempt(self, *words, **options):
        return giveway("run", "--kubeconfig", self.kubeconfig, *words, **options)

    def run(self, *words, **options):
        """Submit a job, and return its name."""
        done = self.attempt("-d", "--image", "train:1", *words, **options)
        assert done.returncode == 0, done.stderr
        self.warnings = done.stderr
        namespace, name = done.stdout.strip().split("/")
        assert namespace == self.namespace
        return name

    def jobs(self):
        listed = self.cluster.api.items("jobs", self.namespace)
        return {job["metadata"]["name"]: job for job in listed}

    def pods_of(self, name, count=1):
        pods = self.cluster.pods(count, **{"job-name": name})
        return sorted(pods, key=lambda pod: pod.name)

    def clear_away(self):
        path = path_of("jobs", self.namespace)
        self.cluster.api.delete(path, propagationPolicy="Background")


def serve(cluster, nodes=2, gpus=4, **policy):
    cluster.add_nodes(nodes, gpus).set_policy({"a": {}}, **policy).serve()
    eventually(lambda: (cluster.status() or {}).get("models"), "the nodes to be published")


def invocation_of(pod):
    """Return the command and the variables that a kubelet would give a pod's first container."""
    container = pod["spec"]["containers"][0]
    variables = {}

    def expand(text):
        def replace(match):
            return "$" if match[0] == "$$" else variables.get(match[1], match[0])

        return re.sub(r"\$\$|\$\(([^)]*)\)", replace, text)

    for entry in container["env"]:
        if "valueFrom" in entry:
            field = entry["valueFrom"]["fieldRef"]["fieldPath"]
            section, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field).groups()
            variables[entry["name"]] = pod["metadata"].get(section, {}).get(key, "")
        else:
            variables[entry["name"]] = expand(entry.get("value", ""))
    return [expand(word) for word in container["command"]], variables


def start(command, variables, **options):
    """Start a container's process. Its image is this Python's environment."""
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env={"PATH": path} | variables, **streams | options)
