"""This module gives one test its nodes, its namespaces, and Giveway with the chart's rights."""

import contextlib
import itertools
import json
import os

from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.client import Refused, path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.drivers.kubernetes.harness.kubelets import Kubelets, holds_a_place
from tests.processes import start_giveway
from tests.support import eventually, giveway

AT_ONCE = {"grace": 0, "min_runtime": 0, "patience": 0}
_serials = itertools.count()


class Pod:
    """This is a test's handle on one pod, with methods that wait for what happens to it."""

    def __init__(self, cluster, created):
        self._cluster = cluster
        meta = created["metadata"]
        self.name = meta["name"]
        self.namespace = meta["namespace"]
        self.uid = meta["uid"]
        self.id = f"{self.namespace}/{self.name}"
        self.path = path_of("pods", self.namespace, self.name)

    def read(self):
        found = self._cluster.api.get(self.path)
        return found if found and found["metadata"]["uid"] == self.uid else None

    @property
    def node(self):
        return (self.read() or {"spec": {}})["spec"].get("nodeName")

    @property
    def annotations(self):
        return self.read()["metadata"].get("annotations", {})

    @property
    def record(self):
        return json.loads(self.annotations["giveway.dev/record"].rpartition(" ")[0])

    @property
    def is_untouched(self):
        """Running, with no notice."""
        found = self.read()
        stopping = found and "deletionTimestamp" in found["metadata"]
        return found and holds_a_place(found) and not stopping and not self.notice

    @property
    def notice(self):
        return json.loads(self.annotations.get("giveway.dev/notice", "null"))

    def condition(self, kind="PodScheduled"):
        conditions = (self.read() or {"status": {}})["status"].get("conditions", ())
        return next((each for each in conditions if each["type"] == kind), {})

    def runs(self, on=None):
        eventually(lambda: self.condition("Ready").get("status") == "True", f"{self.name} to run")
        assert on in (None, self.node)
        return self

    def waits(self, reason, saying=""):
        def says_so():
            assert not self.node, f"{self.name} was bound to {self.node}"
            found = self.condition()
            return found.get("reason") == reason and saying in found["message"]

        eventually(says_so, lambda: f"{self.name} to wait for {reason}, not {self.condition()}")
        return self

    def goes(self):
        eventually(lambda: self.read() is None, f"{self.name} to go")
        return self

    def is_terminating(self):
        return eventually(lambda: self.read()["metadata"].get("deletionTimestamp"), "an eviction")

    def events(self, reason=None):
        found = self._cluster.api.items(
            "events", self.namespace, f"fieldSelector=involvedObject.uid={self.uid}"
        )
        return [each["message"] for each in found if reason in (None, each["reason"])]

    def is_told(self, reason, saying=""):
        return eventually(
            lambda: [m for m in self.events(reason) if saying in m], f"{reason} Event"
        )

    def patch(self, **metadata):
        self._cluster.api.patch(self.path, {"metadata": metadata})

    def ends(self, phase="Succeeded"):
        self._cluster.api.patch(f"{self.path}/status", {"status": {"phase": phase}})

    def delete(self):
        self._cluster.api.delete(self.path)
        return self


class Scheduler:
    """This is one `giveway serve --kubernetes` process, with its log."""

    def __init__(self, cluster, *words, kubeconfig=None):
        self._log = cluster.folder / f"giveway-{next(_serials)}.log"
        command = ["serve", "--kubernetes", f"--policy={cluster.policy_file}", *words]
        with self._log.open("w") as log:
            self.process = start_giveway(
                [*command, f"--kubeconfig={kubeconfig or cluster.own_kubeconfig}"],
                cold=cluster.cold,
                stderr=log,
                env=os.environ | {"GIVEWAY_HOME": str(cluster.folder)},
            )

    @property
    def log(self):
        return self._log.read_text()

    def says(self, text, times=1):
        def said():
            assert self.process.poll() is None, self.log
            return self.log.count(text) >= times

        eventually(said, f"the scheduler to say {text!r}")
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    """A Cluster is one test's nodes, namespaces and schedulers, on a control plane.

    With `cold`, a scheduler is no fork of the warm parent, so its start and memory can be measured.
    """

    def __init__(self, plane, folder, *, cold=False):
        self.cold = cold
        self.plane = plane
        self.api = plane.api
        self.folder = folder
        self.kubelets = Kubelets(self.api)
        self.own_kubeconfig = plane.write_kubeconfig("giveway", {"token": plane.token_of()})
        self.policy_file = folder / "policy.yaml"
        self.schedulers = []
        self.expects_refusals = False
        self._namespaces = {}
        self._made = []
        self._prefix = f"t{next(_serials)}"
        self.set_policy()

    def namespace(self, name="a", **labels):
        if name not in self._namespaces:
            full = self._namespaces[name] = f"{self._prefix}-{name}"
            self.api.create("namespaces", {"metadata": {"name": full, "labels": labels}})
            eventually(lambda: self.api.get(path_of("serviceaccounts", full, "default")))
        return self._namespaces[name]

    def set_policy(self, teams=None, preemption=None, **sections):
        """A team has the namespace of its name, unless it lists others."""
        teams = {
            name: rules
            | {"namespaces": [self.namespace(n) for n in rules.get("namespaces", [name])]}
            for name, rules in (teams or {}).items()
        }
        policy = {"teams": teams, "preemption": AT_ONCE | (preemption or {}), **sections}
        self.policy_file.write_text(json.dumps(policy))
        return self

    def start(self, *words, **options):
        self.schedulers.append(Scheduler(self, *words, **options))
        return self.schedulers[-1]

    def serve(self, *words, **options):
        return self.start(*words, **options).says("scheduling, with")

    def restart(self, *words):
        """As after a crash, but with no wait for the lease to run out."""
        self.schedulers[-1].kill()
        self._free_the_lease()
        return self.serve(*words)

    def _free_the_lease(self):
        with contextlib.suppress(Refused):
            self.api.patch(path_of("leases", HOME, "giveway"), {"spec": {"holderIdentity": None}})

    def add_nodes(self, count, gpus=8, **fields):
        for _ in range(count):
            name = f"n{len(self.kubelets.capacity)}"
            self.kubelets.capacity[name] = gpus
            self.api.create("nodes", manifests.node(name, gpus, **fields))
            self.change_node(name, taints=fields.get("taints"))
        return self

    def change_node(self, name, **spec):
        self.api.patch(path_of("nodes", name=name), {"spec": spec})

    def node(self, name):
        return self.api.get(path_of("nodes", name=name))

    def annotate_node(self, name, annotations):
        self.api.patch(path_of("nodes", name=name), {"metadata": {"annotations": annotations}})

    def node_events(self, name):
        uid = self.node(name)["metadata"]["uid"]
        found = self.api.items("events", "default", f"fieldSelector=involvedObject.uid={uid}")
        return [each["message"] for each in found]

    def create(self, plural, body, team="a"):
        """With no team, the object is in no namespace."""
        namespace = team and self.namespace(team)
        created = self.api.create(plural, body, namespace)
        self._made.append(path_of(plural, namespace, created["metadata"]["name"]))
        return created

    def define(self, resource, kind):
        """Install a custom kind, unless an earlier test has."""
        group, _, plural = resource.split("/")
        if not self.api.get(path_of("customresourcedefinitions", name=f"{plural}.{group}")):
            self.api.create("customresourcedefinitions", manifests.definition(resource, kind))
            eventually(lambda: self.api.get(path_of(resource)))

    def custom(self, resource, kind, name, spec, team="a", **metadata):
        self.define(resource, kind)
        body = {"apiVersion": resource.rpartition("/")[0], "kind": kind, "spec": spec}
        return self.create(resource, body | {"metadata": {"name": name, **metadata}}, team)

    def submit(self, name, *args, team="a", **fields):
        body = manifests.pod(name, *args, **fields)
        return Pod(self, self.api.create("pods", body, self.namespace(team)))

    def pods(self, count, team="a", **labels):
        """The live pods with these labels, once there are so many."""
        selector = ",".join(f"{key}={value}" for key, value in labels.items())

        def found():
            pods = self.api.items("pods", self.namespace(team), f"labelSelector={selector}")
            live = [
                Pod(self, each)
                for each in pods
                if each["status"]["phase"] in ("Pending", "Running")
                and "deletionTimestamp" not in each["metadata"]
            ]
            return len(live) == count and live

        return eventually(found, f"{count} pods of {selector}")

    def settle(self):
        """Returns once the scheduler has acted on all that came before."""
        anywhere = {"tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0}
        marker = self.submit(
            f"marker-{next(_serials)}", 0, team="markers", asks={"a.b/c": "1"}, **anywhere
        )
        marker.waits("Unschedulable").delete()

    def giveway(self, *words):
        done = giveway(*words, "--kubeconfig", self.plane.kubeconfig)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def dashboard_link(self):
        """The command needs a status, which is published a moment after scheduling begins."""
        eventually(self.status)
        return self.giveway("dashboard").strip()

    def status(self):
        found = self.api.get(path_of("configmaps", HOME, "giveway-status"))
        return json.loads(found.get("data", {}).get("status.json", "null"))

    def calendar(self):
        return (self.status() or {}).get("calendar", [])

    def warns(self, saying):
        def problems():
            return (self.status() or {}).get("problems", ())

        eventually(
            lambda: any(saying in each for each in problems()),
            lambda: f"a warning of {saying!r}, not {problems()}",
        )

    def job(self, job_id):
        jobs = (self.status() or {}).get("jobs", ())
        return next((job for job in jobs if job["id"] == job_id), {})

    def team(self, name):
        teams = (self.status() or {}).get("teams", ())
        return next((team for team in teams if team["name"] == name), {})

    def clear_away(self):
        for scheduler in self.schedulers:
            scheduler.kill()
        self.kubelets.stop()
        self._free_the_lease()
        for name in ("giveway-state", "giveway-status"):
            with contextlib.suppress(Refused):
                self.api.patch(path_of("configmaps", HOME, name), {"data": None})
        for path in self._made:
            self.api.delete(path, propagationPolicy="Background")
        eventually(self._is_empty, "the pods to go")
        self.api.delete(path_of("nodes"))

    def _is_empty(self):
        for namespace in self._namespaces.values():
            for plural in ("replicasets", "pods"):
                self.api.delete(path_of(plural, namespace), gracePeriodSeconds=0)
        return not any(self.api.items("pods", namespace) for namespace in self._namespaces.values())
