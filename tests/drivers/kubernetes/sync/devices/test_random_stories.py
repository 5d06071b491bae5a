"""Whatever happens to pods, claims and nodes, the engine holds just what the claims do.

The driver runs here with no API server, so that writes land, fail and are cleared in any order.
"""

import asyncio
import copy
import json
import random
import time
from collections import Counter
from unittest import mock

import msgspec
import pytest

from giveway._drivers.kubernetes.driver import WATCHED, KubernetesDriver
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.dra import CLAIMS, DEVICE_CLASSES, SLICES
from giveway._kube.objects.kinds import NODES, PODS
from giveway._kube.stored.binding_record import RECORD, Signer
from giveway._model.decisions import Start, Stop
from giveway._model.resources import WHOLE
from giveway._service.policy_file import PolicyFile
from tests.drivers.kubernetes.harness import devices, manifests

SIGNER = Signer(b"key", 0)
NAMED = ("x", "y", "z")
MOST_STEPS_TO_REST = 12


class World:
    """This plays the API server, the binder, the claim controller and the kubelets."""

    def __init__(self, chance, policy_file):
        self.chance = chance
        self.policy_file = policy_file
        self.objects = {kind: {} for kind in (PODS, CLAIMS, NODES, SLICES, DEVICE_CLASSES)}
        self.pods = self.objects[PODS]
        self.claims = self.objects[CLAIMS]
        self.serial = 0
        self.starts = self.joins = self.stops = 0
        self.restart()
        self.put(DEVICE_CLASSES, devices.device_class(devices.GPU_CLASS))
        for name in ("n0", "n1"):
            self.add_node(name)
        for name in NAMED:
            self.add_claim(name)

    def restart(self):
        self.cache = InformerCache(None, WATCHED)
        self.driver = KubernetesDriver(self.cache, self.policy_file, SIGNER, RestartHistory())
        self.driver.is_ready = lambda: True
        self.driver.listeners.append(self)
        self.binds = []
        for kind, objects in self.objects.items():
            for body in objects.values():
                self.put(kind, body)

    def put(self, kind, body, gone=False):
        self.objects[kind][body["metadata"]["name"]] = body
        self.cache.store(kind, msgspec.convert(copy.deepcopy(body), kind.type), gone=gone)
        if gone:
            del self.objects[kind][body["metadata"]["name"]]

    # What users and administrators do.

    def add_node(self, name):
        self.put(NODES, manifests.node(name, 0, has={"cpu": "4"}))
        cards = [devices.gpu(name, index) for index in range(3)]
        spec = {"nodeName": name, "devices": cards}
        self.put(SLICES, devices.resource_slice(name, devices.GPU_DRIVER, name, **spec))

    def add_claim(self, name, count=None, **metadata):
        metadata |= {"name": name, "namespace": "a", "uid": name}
        spec = devices.claim_spec(count or self.chance.randint(1, 2))
        self.put(CLAIMS, {"metadata": metadata, "spec": spec, "status": {}})

    def submit(self):
        chance = self.chance
        size = chance.choice([1, 1, 1, 2, 3])
        labels = manifests.gang(f"g{self.serial}", size) if size > 1 else {}
        named = chance.sample(NAMED, chance.choice([0, 1, 1, 2]))
        templates = ["t"] if not named or chance.random() < 0.2 else []
        fields = devices.claiming(*templates, named=named, asks={"cpu": chance.choice("012")})
        tier = chance.choice(["experiment", "experiment", "standard", "critical"])
        for _ in range(size):
            self.serial += 1
            name = f"p{self.serial}"
            pod = manifests.pod(name, tier=tier, labels=labels, **fields)
            pod["metadata"] |= {"namespace": "a", "uid": name}
            pod["status"] = {}
            if templates:
                owner = {"kind": "Pod", "name": name, "uid": name, "controller": True}
                self.add_claim(f"of-{name}", 1, ownerReferences=[owner])
                made = {"name": "c0", "resourceClaimName": f"of-{name}"}
                pod["status"]["resourceClaimStatuses"] = [made]
            self.put(PODS, copy.deepcopy(pod))

    def delete_a_pod(self):
        if self.pods:
            self.delete(self.chance.choice(list(self.pods.values())))

    def delete(self, pod):
        pod["metadata"]["deletionTimestamp"] = "2999-01-01T00:00:00Z"
        self.put(PODS, pod, gone="nodeName" not in pod["spec"])

    def replace_a_node(self):
        name = self.chance.choice(["n0", "n1"])
        self.put(NODES, self.objects[NODES][name], gone=True)
        self.rest()
        self.add_node(name)

    # What the cluster does.

    def end_a_pod(self):
        going = [pod for pod in self.pods.values() if "deletionTimestamp" in pod["metadata"]]
        if going:
            self.put(PODS, self.chance.choice(going), gone=True)

    def clear_claims(self):
        binding = {info.pod.metadata.uid for pods, _ in self.binds for info in pods}
        bound = {name for name, pod in self.pods.items() if "nodeName" in pod["spec"]}
        for claim in self.claims.values():
            reserved = claim["status"].get("reservedFor", [])
            kept = [each for each in reserved if each["uid"] in bound | binding]
            claim["status"] = claim["status"] | {"reservedFor": kept} if kept else {}
            self.put(CLAIMS, claim)

    def advance_a_bind(self):
        if not self.binds:
            return
        pods, is_written = self.binds.pop(self.chance.randrange(len(self.binds)))
        plans = [(info, plan) for info in pods for plan in info.claim_plans]
        may_go_on = self.chance.random() < 0.9 and all(
            info.pod.metadata.name in self.pods and not info.record.stopping for info in pods
        )
        if may_go_on and not is_written and all(self.reserve(*each) for each in plans):
            self.binds.append((pods, True))
            return
        for info in pods:
            if may_go_on and is_written:
                self.pods[info.pod.metadata.name]["spec"]["nodeName"] = info.assumed_node
                self.put(PODS, self.pods[info.pod.metadata.name])
            else:
                info.assumed_node = info.record = None
                info.claim_plans = ()
                self.driver.pods.mark_stale([info])
        for _, plan in plans:
            self.driver.claims.forget(plan)

    def reserve(self, info, plan):
        claim = self.claims[plan.name]
        status = claim["status"]
        if not status.get("allocation", plan.allocation):
            return False
        self.joins += "allocation" in status
        status.setdefault("allocation", plan.allocation)
        assert set(ids_of(claim)) == plan.devices
        assert all(f"/{info.assumed_node}/" in device for device in plan.devices)
        name = info.pod.metadata.name
        status.setdefault("reservedFor", []).append({"resource": "pods", "name": name, "uid": name})
        self.put(CLAIMS, claim)
        return True

    # The driver calls these.

    def on_pod_changed(self, info, before):
        pass

    def on_decision(self, decision, desired):
        if isinstance(decision, Start):
            self.starts += 1
            self.binds.append((desired.pods, False))
        elif isinstance(decision, Stop):
            self.stops += 1
            for info in desired.pods:
                if info.pod.spec.node_name:
                    self.delete(self.pods[info.pod.metadata.name])

    def on_step_finished(self, groups):
        for name, pod in self.pods.items():
            info = self.driver.pods.by_id[f"a/{name}"]
            if info.record and "nodeName" in pod["spec"]:
                pod["metadata"]["annotations"] = {RECORD: SIGNER.sign(name, info.record)}

    def rest(self):
        for _ in range(MOST_STEPS_TO_REST):
            self.driver.loop.step()
            if not (self.driver.pods.has_work or self.driver.claims.has_work):
                return
        raise AssertionError("the driver does not come to rest")

    def check(self):
        taken = {name: set(ids_of(claim)) for name, claim in self.claims.items()}
        for pods, _ in self.binds:
            for plan in (plan for info in pods for plan in info.claim_plans):
                taken[plan.name] |= plan.devices
        counts = Counter(device for ids in taken.values() for device in ids)
        assert max(counts.values(), default=1) == 1, "a device is given twice"
        groups = {desired.group for desired in self.driver.jobs.known.values()}
        for slot in (slot for group in groups for slot in group.reserved_slots):
            counts.update(each.device for each in slot.binding.claimed)
        held = Counter()
        for node in self.driver.engine._state.cluster.nodes.values():
            for device, free in zip(node.spec.devices, node.free_as_allocated.devices, strict=True):
                held[device.id] += (WHOLE - free) // WHOLE
        assert +held == counts
        assert not any(info.bind_failure for info in self.driver.pods.by_id.values())


def ids_of(claim):
    results = claim["status"].get("allocation", {"devices": {"results": []}})["devices"]["results"]
    return [f"{each['driver']}/{each['pool']}/{each['device']}" for each in results]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 20))]
)
def test_each_allocated_device_is_held_exactly_once(tmp_path, seed):
    chance = random.Random(seed)
    preemption = {"grace": 60 * (seed % 2), "min_runtime": 0, "patience": 0}
    policy = {"preemption": preemption, "teams": {"a": {"protected": 2}}}
    (path := tmp_path / "policy.yaml").write_text(json.dumps(policy))

    async def play():
        world = World(chance, PolicyFile(path))
        moves = {
            world.submit: 8,
            world.delete_a_pod: 16,
            world.end_a_pod: 12,
            world.clear_claims: 12,
            world.advance_a_bind: 30,
            world.replace_a_node: 1,
            world.restart: 1,
        }
        for _ in range(400):
            for move in chance.choices(list(moves), list(moves.values()), k=chance.randint(1, 2)):
                move()
            world.rest()
            world.check()
        return world

    world = asyncio.run(play())

    assert world.starts > 5
    assert world.joins > 0


def test_nothing_is_decided_while_it_is_unknown_which_devices_are_taken():
    world = World(random.Random(0), PolicyFile(None))
    assert world.driver.claims.is_ready

    world.cache.errors[CLAIMS] = "cannot read resourceclaims: the server is failing"

    assert not world.driver.claims.is_ready
    empty = InformerCache(None, WATCHED)
    empty.errors.update(world.cache.errors)
    assert KubernetesDriver(empty, PolicyFile(None), SIGNER, RestartHistory()).claims.is_ready


def test_offers_for_a_kind_of_request_go_some_time_after_its_last_pod():
    async def play():
        world = World(random.Random(0), PolicyFile(None))
        world.submit()
        world.rest()
        for pod in list(world.pods.values()):
            world.delete(pod)
        has_offers = []
        for minutes in (2, 4):
            with mock.patch.object(
                world.driver.clock, "now", return_value=time.time() + 60 * minutes
            ):
                world.rest()
                world.rest()
            has_offers.append(bool(world.driver.engine.node("n0").offers))
        return has_offers

    assert asyncio.run(play()) == [True, False]
