"""Small valid inputs of every kind, each with as many features as fit."""

import json
from pathlib import Path

from tests.audit.dumps import H100, quota
from tests.drivers.kubernetes.harness import devices, manifests
from tests.prometheus import ENGINE, MEMORY, UTIL, series
from tests.support import ROOT
from tests.whatif.quotas.manifests import GPU, kueue, thing
from tests.whatif.quotas.test_slurm import DUMP, DUMPED_QOS, RESERVATIONS

_SLURM = ROOT / "tests/sources/slurm"
_NOON = "2030-01-31T12:00:00Z"
NOW = 1_896_100_000


def slurm(name, lines=None):
    return "".join((_SLURM / name).read_text().splitlines(keepends=True)[:lines])


def listed(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


def typed(kind, body, version="v1", **more):
    metadata = {"namespace": "a", "uid": "u", "creationTimestamp": _NOON} | body["metadata"]
    if kind == "Node":
        del metadata["namespace"]
    return {"apiVersion": version, "kind": kind, **body, "metadata": metadata, **more}


POLICY = """\
tiers:
  critical: {teams: [fraud], min_priority: 1000, max_grace: 1m}
  experiment: {default_time_limit: 1d, max_time_limit: 3d, share: 0.25}
team_defaults: &usual {protected: 0, weight: 2}
teams:
  fraud: {guarantee: 16, limit: 32, protected: 16, groups: [fraud], budget: {money: 900}}
  research:
    guarantee: {H100: 4, L4: 2}
  vision: {<<: *usual, parent: research, lending_limit: 1, users: [user1, user2]}
reservations:
  class: {team: fraud, gpus: 4, start: 2027-01-12T14:00:00+01:00, duration: 2h, repeat: weekly}
  fan: {cards: [0], start: 2027-01-12 15:00, time_zone: Europe/Berlin, duration: 4h}
  replayed: {nodes: [n0], start: 3600, duration: 1h, repeat: daily, until: 90000}
preemption: {grace: 2m, consolidate: true}
idle: {below: 5%, most_per_hour: 3}
kubernetes: {topology: {rack: example.com/rack}}
prices: {default: 2.50}
currency: EUR
"""
KUBECONFIG = """\
current-context: one
contexts:
- {name: one, context: {cluster: c, user: u, namespace: a}}
clusters:
- name: c
  cluster: &c {server: "https://127.0.0.1:1", certificate-authority-data: YWJj}
- {name: d, cluster: *c}
users:
- name: u
  user:
    token: hush
    client-key: key.pem
    exec: {apiVersion: v1, command: ./never-run, args: [a], env: [{name: A, value: b}]}
"""

CSV_JOBS = [
    "job,team,tier,submit,duration,gpus,cpus,mem,checkpoint,topology_preferred\n"
    "j1,a,critical,0,600,8,4,16G,never,rack\nj2,b,experiment,5,1:30:00,0.5,1,512M,30m,\n",
    "Report\nID;User;Submitted;Start;End;GPUs;Nodes;GPU type\n"
    '1;ann;31/01/2030 09:00;31/01/2030 09:05;31/01/2030 11:00;2;1;"H100|A100"\n'
    "2;bob;1 Feb 2030 9:00 pm;2030-02-01T21:30:00+00:00;;16;2;\nTotal;;;;;18;;\n",
    "date,submit,wait (min),Run time (h),num_gpus\n2030-01-31,09:00,2,1.5,1\n",
    "submit,duration,gpus,time_limit,deadline,escalate\n0,600,16,5m,900,\n5,60,1,60,700,critical\n",
    "submit,duration,gpus,peak_use,gpu_memory,serving\n0,9h,1,90% for 1h then 0%,20G,no\n",
]
SACCT = slurm("sacct.txt", 6)
_JOB = json.loads(slurm("sacct.json"))["jobs"][0]
_READ = ("job_id", "account", "user", "array", "het", "state", "time", "tres")
SACCT_JSON = {"jobs": [{key: _JOB[key] for key in _READ}]}
NODE_FILES = [
    "node,gpus,count,model,cpus,memory_gib,rack,owner\ng[01-03],8,1,H100,64,512,r1,a\n"
    "v,2,2,V100,8,64,r2,\n",
    slurm("sinfo.txt"),
    slurm("sinfo-wide.txt"),
    "NodeName=g[1-2] CPUTot=32\n   Gres=gpu:a100:4(S:0-1),shard:8\n   RealMemory=640 State=IDLE\n",
]
SLURM_NODES_JSON = {
    "nodes": [{"name": "g1", "gres": "gpu:4", "cpus": 32, "real_memory": 640, "state": ["IDLE"]}],
    "sinfo": [{"nodes": {"nodes": ["g2"]}, "gres": {"total": "gpu:2"}, "cpus": {"maximum": 8}}],
}
SLURM_TABLES = [
    path.read_text()
    for path in sorted((Path(__file__).parents[2] / "examples/audit-slurm").glob("*.txt"))
]
SACCTMGR = slurm("assoc.txt") + "Name|Priority|MaxWall\nnormal|10|\nhigh|100|2-00:00:00\nlow|0|\n"
SACCTMGR_DUMP = DUMPED_QOS + DUMP + RESERVATIONS + "PriorityDecayHalfLife = 7-00:00:00\n"
QUEUES = [
    listed(*kueue(), thing("kueue.x-k8s.io/v1", "ResourceFlavor", "big", nodeLabels=H100)),
    listed(
        thing("scheduling.volcano.sh/v1", "Queue", "ml", deserved={GPU: "8"}, weight=2),
        thing("scheduling.volcano.sh/v1", "Queue", "x", parent="ml", capability={GPU: 4}),
        thing(
            "scheduling.run.ai/v2", "Queue", "k", parentQueue="x", resources={"gpu": {"quota": 2}}
        ),
    ),
]

_BOUND = {"type": "PodScheduled", "status": "True", "lastTransitionTime": _NOON}
_RUNNING = {"phase": "Running", "conditions": [_BOUND]}
_ENDED = {"name": "main", "state": {"terminated": {"finishedAt": "2030-01-31T13:00:00Z"}}}
_SLICED = {"nvidia.com/gpu.product": "A100-SHARED", "nvidia.com/gpu.replicas": "4"}
NODE = typed("Node", manifests.node("n1", 8, H100 | {"zone": "1"}))
RUNNING_POD = typed(
    "Pod", manifests.pod("runs", 4, "experiment", nodeName="n1", asks={"cpu": "1"}), status=_RUNNING
)
JOB = typed("Job", manifests.job("sweep", 2), "batch/v1")
_DEVICE = {
    "name": "gpu-0",
    "attributes": {"type": {"string": "gpu"}},
    "capacity": {"memory": {"value": "80Gi"}},
}
_DRA = "resource.k8s.io/v1"
_PARTS = [devices.shareable_gpu("n1", 0), devices.mig_slice("n1", 1, "3g.40gb", 0)]
_RESULT = {"request": "gpu", "driver": devices.GPU_DRIVER, "pool": "n1"}
_RESULTS = [
    _RESULT | {"device": "gpu-0", "shareID": "x", "consumedCapacity": {"memory": "20Gi"}},
    _RESULT | {"device": _PARTS[1]["name"]},
]
_SLICE = devices.resource_slice("s", devices.GPU_DRIVER, "n1", nodeName="n1", devices=_PARTS)
_CLAIMING = manifests.pod("claims", 0, nodeName="n1", **devices.claiming(named=["c"]))
CLUSTERS = [
    listed(NODE, RUNNING_POD, typed("Pod", manifests.pod("waits", 8, "critical"))),
    listed(
        typed("Node", manifests.node("n1", 0)),
        {"apiVersion": _DRA, "kind": "ResourceSlice", **_SLICE},
        typed("Pod", _CLAIMING, status=_RUNNING),
        typed(
            "ResourceClaim",
            {"metadata": {"name": "c"}, "spec": devices.claim_spec(2)},
            _DRA,
            status={
                "allocation": {"devices": {"results": _RESULTS}},
                "reservedFor": [{"resource": "pods", "name": "claims", "uid": "u"}],
            },
        ),
    ),
    listed(
        typed("Node", manifests.node("n1", 8, _SLICED, has={"nvidia.com/mig-1g.10gb": "7"})),
        typed(
            "Pod",
            manifests.pod("done", 1, None, manifests.gang("g", 2), nodeName="n1"),
            status=_RUNNING | {"phase": "Succeeded", "containerStatuses": [_ENDED]},
        ),
        typed(
            "Pod",
            manifests.pod("part", 0, annotations={"gpu-fraction": "0.5"}, nodeName="n1"),
            status=_RUNNING,
        ),
    ),
    listed(
        NODE,
        JOB,
        typed("ResourceQuota", quota("a", 1, 1)),
        kueue()[0],
        thing(
            "resource.k8s.io/v1",
            "ResourceSlice",
            "s",
            driver="gpu.nvidia.com",
            nodeName="n2",
            devices=[_DEVICE],
        ),
    ),
]
SCRAPE = "# TYPE DCGM_FI_DEV_GPU_UTIL gauge\n" + "".join(
    f"{each} {value}\n"
    for each, value in {
        series(UTIL, "n1", 0, "a/runs"): 0,
        series(MEMORY, "n1", 0, "a/runs"): 6000,
        series(ENGINE, "n1", 1, "a/b", GPU_I_ID=3, GPU_I_PROFILE="1g.10gb"): "0.5 1896100000",
    }.items()
)
_LABELS = {"UUID": "GPU-0", "Hostname": "n1", "namespace": "a", "pod": "runs"}
INSTANT_ANSWER = {
    "status": "success",
    "data": {"result": [{"metric": _LABELS | {"__name__": UTIL}, "value": [NOW, "0"]}]},
}
RANGE_ANSWER = {
    "status": "success",
    "warnings": ["partial"],
    "data": {
        "result": [
            {
                "metric": _LABELS | {"resource": resource, "node": "n1", "container": "main"},
                "values": [[NOW, amount]],
            }
            for resource, amount in (("memory", "4096"), ("cpu", "2"), ("nvidia_com_gpu", "2"))
        ]
    },
}

POD_KEYS = {
    "after": "prepare, train.1,4-9",
    "after-any": "train.0-90:10",
    "begin": "2030-01-31T22:00Z",
    "hold": "ann",
    "cancel": "true",
    "requeue": "ann 1",
    "sweep": "train",
    "task": "3",
    "tasks": "1-40",
    "at-once": "4",
    "at-limit": "end",
    "at-preemption": "end",
    "at-reclaim": "end",
    "new-tier": "critical",
    "new-time-limit": "2h",
    "new-deadline": "none",
    "new-escalate": "critical",
    "tier": "critical",
    "team": "a",
    "user": "ann",
    "checkpoint": "30m",
    "grace": "90s",
    "time-limit": "1-02:00:00",
    "interactive": "false",
    "serving": "true",
    "gang": "g",
    "gang-size": "1",
    "shared-gpus": "true",
    "isolated": "true",
    "gpu-memory": "16G",
    "gpu-fraction": "25%",
    "gpu-model": "H100,A100",
    "mig": "1g.10gb",
    "topology-required": "rack",
    "topology-preferred": "zone",
    "snooze-until": _NOON,
    "record": '{"traits":{"team":"a","tier":"b","user":"c"},"submitted_at":1,"started_at":1} 0',
}
_SPREAD = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
_ABOVE = {"matchExpressions": [{"key": "zone", "operator": "Gt", "values": ["0"]}]}
FUSSY_POD = typed(
    "Pod",
    manifests.pod(
        "fussy",
        8,
        asks={"cpu": "500m", "memory": "1Gi", "example.com/thing": "0"},
        ports=[80],
        owner=JOB,
        priority=5,
        tolerations=[{"key": "k", "operator": "Equal", "value": "1"}],
        topologySpreadConstraints=[_SPREAD],
        affinity=manifests.required("podAntiAffinity", manifests.term(app="x"))
        | {
            "nodeAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [
                    {"weight": 1, "preference": _ABOVE}
                ]
            }
        },
    ),
)
