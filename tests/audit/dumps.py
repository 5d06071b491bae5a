"""These helpers build clusters as kubectl would save them, and audit them."""

import io
import json
import time
from collections import Counter
from datetime import UTC, datetime

from ruamel.yaml import YAML

from tests.drivers.kubernetes.harness import manifests
from tests.prometheus import MEMORY, UTIL, series
from tests.support import giveway

H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.memory": "81559"}
TIME_SLICED = {"nvidia.com/gpu.product": "Tesla-T4-SHARED", "nvidia.com/gpu.replicas": "4"}
A_MONTH = 730 * 4
"""The monthly cost of one GPU, at the price that these tests state."""


def ago(hours):
    return datetime.fromtimestamp(time.time() - hours * 3600, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def as_yaml(*documents):
    text = io.StringIO()
    # The copy through JSON shares no objects, so the YAML has no aliases.
    YAML(typ="safe").dump_all(json.loads(json.dumps(documents)), text)
    return text.getvalue()


class Dump:
    """This is a saved cluster that a test adds to, with a scrape of its GPUs."""

    def __init__(self, folder):
        self.folder = folder
        self.items = []
        self.values = {}
        self._cards_used = Counter()

    def add(self, kind, body, version="v1"):
        self.items.append({"apiVersion": version, "kind": kind, **body})

    def node(self, name, gpus=8, labels=H100, **more):
        self.add(
            "Node", manifests.node(name, gpus, labels | {"pool": name.partition("-")[0]}, **more)
        )
        return self

    def pod(
        self, name, gpus=1, on=None, busy=(), memory=70_000, team="a", age=240, status=(), **spec
    ):
        """`busy` has a per cent for each card. A waiting pod's `on` is a pool, after a ?."""
        waits = not on or on.startswith("?")
        where = {"nodeName": on}
        if waits:
            where = {"nodeSelector": {"pool": on[1:]} if on else {}}
        body = manifests.pod(name, gpus, schedulerName="default-scheduler", **where, **spec)
        body["metadata"] |= {"namespace": team, "creationTimestamp": ago(age)}
        bound = {"type": "PodScheduled", "status": "True", "lastTransitionTime": ago(age)}
        state = {"phase": "Pending"} if waits else {"phase": "Running", "conditions": [bound]}
        self.add("Pod", body | {"status": state | dict(status)})
        for value in busy:
            card = self._cards_used[on]
            self._cards_used[on] += 1
            self.values[series(UTIL, on, card, f"{team}/{name}")] = value
            self.values[series(MEMORY, on, card, f"{team}/{name}")] = memory
        return self

    def save(self):
        (self.folder / "dump.json").write_text(json.dumps({"kind": "List", "items": self.items}))
        return self.folder / "dump.json"

    def scrape(self):
        (self.folder / "dcgm.txt").write_text("".join(f"{s} {v}\n" for s, v in self.values.items()))
        return f"--dcgm={self.folder / 'dcgm.txt'}"

    def audit(self, *words):
        if self.values and not words:
            words = [self.scrape()]
        return audit(self.save(), *words)


def audit(*words, **options):
    done = giveway("audit", "--json", "--price=4", *words, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def found_in(report):
    return {each["subject"]: (each["kind"], each["gpus"]) for each in report["findings"]}


def quota(team, has, uses):
    amounts = [{"requests.nvidia.com/gpu": str(count)} for count in (has, uses)]
    status = dict(zip(("hard", "used"), amounts, strict=True))
    return {
        "metadata": {"name": "gpus", "namespace": team},
        "spec": {"hard": amounts[0]},
        "status": status,
    }


def wasteful(dump):
    """Add each kind of waste, in a pool of its own. Return what an audit has to find."""
    crashing = {
        "name": "main",
        "restartCount": 41,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
    }
    finished = {"name": "main", "state": {"terminated": {"exitCode": 0}}}
    dump.node("held-1").node("held-2")
    dump.pod("jupyter-forgotten", 2, "held-1", [0, 1], team="research")
    dump.pod("crashing", 1, "held-1", [0], team="search", status={"containerStatuses": [crashing]})
    dump.pod("finished", 1, "held-1", team="search", status={"containerStatuses": [finished]})
    dump.pod("just-in-case", 4, "held-1", [95, 0, 0, 0], team="vision")
    dump.pod("small", 1, "held-2", [12], memory=6000, team="speech")
    dump.pod("unmeasured", 3, "held-2", team="speech")
    dump.pod("half-0", 4, "held-2", [0] * 4, team="vision", labels=manifests.gang("half", 2))
    dump.pod("half-1", 4, "?held", team="vision", labels=manifests.gang("half", 2))
    for name in ("split-1", "split-2"):
        dump.node(name).pod(f"on-{name}", 5, name, [90] * 5, team="search")
    dump.pod("needs-six", 6, "?split", team="fraud", age=9)
    dump.node("kept-1", taints=[{"key": "reserved-for-launch", "effect": "NoSchedule"}])
    dump.pod("shut-out", 8, "?kept", team="research", age=30)
    dump.node("quota-1", 4).pod("fills-its-quota", 2, "quota-1", [90, 90], team="ads")
    dump.add("ResourceQuota", quota("ads", 2, 2))
    dump.add("ResourceQuota", quota("maps", 8, 0))
    job = manifests.job(
        "next-sweep", gpus=2, nodeSelector={"pool": "quota"}, schedulerName="default-scheduler"
    )
    job["metadata"] |= {"namespace": "ads", "creationTimestamp": ago(5)}
    dump.add("Job", job, "batch/v1")
    dump.node("busy-1").pod(
        "weekend-sweep", 8, "busy-1", [99] * 8, team="research", tier="experiment"
    )
    dump.pod("retrain", 4, "?busy", team="fraud", tier="critical", age=3)
    return {
        "research/jupyter-forgotten": ("idle", 2),
        "search/crashing": ("idle", 1),
        "search/finished": ("idle", 1),
        "vision/just-in-case": ("unused-cards", 3),
        "speech/small": ("sliceable", 0.858),
        "vision/gang/half": ("half-placed", 4),
        "fraud/needs-six": ("fragmented", 6),
        "research/shut-out": ("reserved", 8),
        "ads/job/next-sweep": ("idle-quota", 2),
        "fraud/retrain": ("inverted", 4),
    }
