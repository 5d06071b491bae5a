"""A pod gets its part of a card by the cluster's best means, or is told what to edit."""

import json
import re

import pytest

from tests.backends.submitting.researcher import RIGHTS, Researcher
from tests.drivers.kubernetes.harness import devices, manifests
from tests.drivers.kubernetes.harness.allocations import results_of
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.cluster import Pod
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.drivers.kubernetes.harness.kubectl import kubectl
from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.drivers.kubernetes.sync.test_sharing import H100, described
from tests.manual.test_moving import MUTATING
from tests.support import assert_refused, eventually, giveway

SLICED = described(product="NVIDIA-L4-SHARED", count=2, replicas=4, memory=24000)
MIXED = described("mixed", product=H100, count=2, memory=81559)
SMALL, LARGE = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"
TEMPLATES = {
    "apiGroups": ["resource.k8s.io"],
    "resources": ["resourceclaimtemplates"],
    "verbs": ["create"],
}


def manifest(name, annotations=None, gpus=0, **fields):
    body = manifests.pod(name, gpus, annotations=annotations, **fields)
    return {"apiVersion": "v1", "kind": "Pod"} | body


def create(cluster, body):
    return Pod(cluster, cluster.api.create("pods", body, cluster.namespace()))


def edited(cluster, body, message):
    """Do as a message says, with kubectl, and return the new pod."""
    patch, template = re.search(r"this patch: (.*?)(?: First apply this: (.*))?$", message).groups()
    if template:
        assert "resourceclaimtemplate" in kubectl(cluster.plane, "apply", "-f-", text=template)
    words = ("patch", "--local", "-f-", "-ojson", "-p", patch)
    body = json.loads(kubectl(cluster.plane, *words, text=json.dumps(body)))
    body["metadata"]["name"] += "-edited"
    return create(cluster, body)


def after_its_edit(cluster, body, reason="InvalidRequest", saying="asks for no GPU"):
    message = create(cluster, body).waits(reason, saying).condition()["message"]
    return edited(cluster, body, message).runs()


def limits_of(pod):
    spec = pod.read()["spec"]
    containers = (*spec.get("initContainers", ()), *spec["containers"])
    return {each["name"]: each["resources"].get("limits", {}) for each in containers}


def is_charged(cluster, gpus):
    def used():
        return cluster.team("a").get("used")

    eventually(lambda: used() == gpus, lambda: f"a charge of {gpus}, not {used()}")


def has_published(cluster, *words):
    def table():
        found = cluster.api.get(path_of("configmaps", HOME, "giveway-status"))
        return found.get("data", {}).get("means", "")

    eventually(lambda: all(word in table() for word in words), table)


def gpus_told(cluster, pod):
    return json.loads(cluster.giveway("why", "--json", pod.id))["gpus"]


def taken_by(dra, pod):
    results = [each for claim in dra.claims_of(pod) for each in results_of(claim)]
    return [(each["device"], each.get("consumedCapacity")) for each in results]


def test_with_a_device_plugin_each_edit_makes_a_pod_start_on_its_share(cluster):
    cluster.add_nodes(1, 8, labels=SLICED)
    cluster.add_nodes(1, 1, labels=MIXED, has={SMALL: "2", LARGE: "2"})
    cluster.set_policy(teams={"a": {}}).serve()

    quarter = after_its_edit(cluster, manifest("kai", {"gpu-fraction": "0.25"}))
    assert (quarter.node, limits_of(quarter)) == ("n0", {"main": {GPU: "1"}})
    is_charged(cluster, 0.25)
    by_memory = after_its_edit(cluster, manifest("ours", {"giveway.dev/gpu-memory": "8G"}))
    assert limits_of(by_memory) == {"main": {SMALL: "1"}}
    is_charged(cluster, 0.392)
    hami = manifest("hami", gpus=1, asks={"nvidia.com/gpumem": "30k", "nvidia.com/gpucores": "50"})
    hami = after_its_edit(cluster, hami, "Unsupported", "gpumem and nvidia.com/gpucores")
    assert limits_of(hami) == {"main": {LARGE: "1"}}
    is_charged(cluster, 0.82)
    assert [gpus_told(cluster, pod) for pod in (quarter, by_memory, hami)] == [0.25, 0.142, 0.428]
    with_a_unit = cluster.submit("unit", asks={"nvidia.com/gpumem": "3Gi"})
    with_a_unit.waits("Unsupported", '"3072Mi"').delete()

    keys = {
        "gpu-memory": "2000",
        "gpu-fraction-num-devices": "2",
        "gpu-fraction-container-name": "model",
    }
    two = manifest("two", keys, nodeSelector={manifests.HOSTNAME: "n0"})
    two["spec"]["containers"].append(manifests.container("model"))
    two = after_its_edit(cluster, two)
    assert list(limits_of(two).items()) == [("main", {}), ("model", {GPU: "2"})]
    is_charged(cluster, 1.32)

    # As in the first release, this key beside a GPU is the least that a whole card has to have.
    whole = create(cluster, manifest("whole", {"giveway.dev/gpu-memory": "4G"}, gpus=1)).runs("n1")
    whole.is_told("Advice", "gets a whole card")
    is_charged(cluster, 2.32)
    cluster.restart()
    cluster.submit("typo", 0, annotations={"gpu-fraction": "half"}).waits("InvalidRequest", "50%")
    is_charged(cluster, 2.32)


@pytest.mark.slow
def test_a_pod_that_asks_wrongly_is_put_right_and_none_goes_without_in_silence(cluster):
    cluster.add_nodes(1, 0, labels=MIXED, has={SMALL: "7"}).set_policy(teams={"a": {}}).serve()

    wrong = manifest("wrong", {"gpu-fraction": "10%"}, gpus=1)
    wrong = after_its_edit(cluster, wrong, saying="nothing that this cluster has as nvidia.com/gpu")
    assert limits_of(wrong) == {"main": {SMALL: "1"}}
    keys = {"gpu-fraction": "0.1", "gpu-fraction-container-name": "warm"}
    early = manifest("early", keys, asks={SMALL: "1"}, initContainers=[manifests.container("warm")])
    early = after_its_edit(cluster, early, saying="in the container warm")
    assert limits_of(early) == {"warm": {SMALL: "1"}, "main": {}}
    cluster.submit("nobody", 0, annotations=keys).waits("InvalidRequest", "no container 'warm'")
    cluster.submit("slice", 0, labels={"giveway.dev/mig": "1g.10gb"}).runs().is_told(
        "Advice", "gets none"
    )
    job = manifests.job("owned", gpus=0)
    job["metadata"]["annotations"] = {"giveway.dev/gpu-memory": "8G"}
    cluster.create("jobs", job)
    cluster.pods(1, **{"job-name": "owned"})[0].waits("InvalidRequest", SMALL)

    spec = {"replicatedJobs": [{"name": "w", "template": {"spec": job["spec"]}}]}
    keys = {"giveway.dev/gpu-memory": "8G"}
    owner = cluster.custom(
        "jobset.x-k8s.io/v1alpha2/jobsets", "JobSet", "set", spec, annotations=keys
    )
    labels = {"jobset.sigs.k8s.io/jobset-name": "set", "jobset.sigs.k8s.io/replicatedjob-name": "w"}
    cluster.create("jobs", manifests.job("set-w-0", gpus=0, owner=owner, labels=labels))
    cluster.pods(1, **{"job-name": "set-w-0"})[0].runs().is_told("Advice", "gets none")

    # The edit follows the fleet.
    held = cluster.submit("large", 0, annotations={"gpu-memory": "30Gi"})
    held.waits("InvalidRequest", f'"{GPU}": 1')
    cluster.add_nodes(1, 0, labels=MIXED, has={LARGE: "2"})
    held.waits("InvalidRequest", f'"{LARGE}": 1')
    most = {"gpu-fraction": "0.9"}
    most = cluster.submit("most", annotations=most).waits("Unschedulable", "at least 0.9 GPU")
    cluster.add_nodes(1, 2, labels=MIXED)  # The first pod that was held now takes one.
    most.runs().is_told("Advice", "so it gets a whole card")


@pytest.mark.slow
def test_with_only_claims_run_writes_one_and_so_does_an_edit(dra):
    cluster = dra.add_nodes(2, 2).cluster
    cut = [("1g.10gb", 0), ("1g.10gb", 1), ("3g.40gb", 4)]
    dra.add_nodes(1, 0).publish("n2", [devices.mig_slice("n2", 0, *each) for each in cut])
    cluster.set_policy(teams={"a": {}}).serve()
    has_published(cluster, "whole", "3g.40gb")
    ann = Researcher(cluster, rights=[*RIGHTS, TEMPLATES])

    try:
        gang = [pod.runs() for pod in ann.pods_of(ann.run("--gpus", 4, "--", "true"), 2)]
        assert ann.warnings == ""
        assert [len(dra.devices_of(pod)) for pod in gang] == [2, 2]
        [part] = ann.pods_of(ann.run("--gpus", 0.1, "--", "true"))
        assert "mig-1g10gb" in dra.devices_of(part.runs())[0]
        [twin] = ann.pods_of(ann.run("--gpus", 0.1, "--", "true"))
        assert twin.runs().read()["spec"]["resourceClaims"] == part.read()["spec"]["resourceClaims"]
        assert not twin.events("Advice")

        kai = after_its_edit(cluster, manifest("kai", {"gpu-memory": "20000"}))
        assert "mig-3g40gb" in dra.devices_of(kai)[0]
        is_charged(cluster, 4.712)
        assert "ResourceClaimTemplate" in (told := cluster.giveway("why", f"{kai.namespace}/kai"))
        assert told.count("{") == told.count("}")

        # These stay Unschedulable, as an autoscaler may add a node that has a device plugin.
        gang[0].ends()
        by_claim = "Unschedulable", "no DeviceClass gives them as nvidia.com/"
        plain = after_its_edit(cluster, manifest("plain", gpus=2), *by_claim)
        assert (len(dra.devices_of(plain)), limits_of(plain)) == (2, {"main": {}})
        part.ends()
        named = after_its_edit(cluster, manifest("named", asks={SMALL: "1"}), *by_claim)
        assert "mig-1g10gb" in dra.devices_of(named)[0]
        assert not named.events("Advice")
        planning = giveway("mig-plan", "--kubeconfig", cluster.plane.kubeconfig)
        assert_refused(planning, "not a DRA driver")
    finally:
        ann.clear_away()


def test_with_the_gates_on_a_pod_starts_as_it_is_written(alpha_dra):
    dra = alpha_dra
    cluster = dra.add_nodes(1, 1, card=devices.shareable_gpu).add_partitionable_node().cluster
    cluster.set_policy(teams={"a": {}}).serve()
    has_published(cluster, "share", "1g.10gb")

    def submit(name, annotations, tier="experiment"):
        return create(cluster, manifest(name, annotations, tier=tier))

    half = submit("half", {"gpu-fraction": "50%"}).runs(on="n0")
    quarter = submit("quarter", {"giveway.dev/gpu-memory": "20G"}, "standard").runs(on="n0")
    assert taken_by(dra, half) == [("gpu-0", {"memory": "40Gi"})]
    assert taken_by(dra, quarter) == [("gpu-0", {"memory": "20Gi"})]
    submit("rest", {"gpu-memory": "20480"}, "standard").runs(on="n0")
    is_charged(cluster, 1)

    # The capacity is used up, so the next best is a slice that is cut for the pod.
    cut = submit("cut", {"gpu-fraction": "1/4"}, "standard").runs(on="n1")
    assert "mig-2g20gb" in dra.devices_of(cut)[0]
    is_charged(cluster, 1.285)
    cluster.restart()
    submit("urgent", {"gpu-memory": "40G"}, "critical").runs(on="n0")  # No slice has so much.
    half.goes()
    assert quarter.is_untouched
    is_charged(cluster, 1.285)
    three = submit("three", {"gpu-fraction": "0.25", "gpu-fraction-num-devices": "3"})
    three.waits("Unschedulable", "resources.limits")


@pytest.mark.slow
def test_the_admission_policy_names_the_resource_that_the_scheduler_would(alpha_dra):
    cluster = alpha_dra.cluster.add_nodes(1, 8, labels=SLICED)
    cluster.add_nodes(1, 1, labels=MIXED, has={SMALL: "2", LARGE: "2"}).serve()
    path = path_of("pods", cluster.namespace()) + "?dryRun=All"

    def admitted(body):
        spec = cluster.api.call("POST", path, body)["spec"]
        containers = (*spec.get("initContainers", ()), *spec["containers"])
        return [each["resources"].get("limits", {}) for each in containers]

    eventually(lambda: admitted(manifest("p", {"gpu-fraction": "0.1"})) == [{SMALL: "1"}])
    for keys, resource in [
        *(
            ({"gpu-fraction": text}, SMALL)
            for text in ("0.142", " .1", "0,1", "10 %", "1/7", "100m", "1e-1")
        ),
        *(({"gpu-fraction": text}, GPU) for text in ("0.143", "0.25", "0.501", "1")),
        *(({"gpu-memory": text}, LARGE) for text in ("30000", "30G", "30 GiB", "30000Mi", "0.03T")),
        ({"giveway.dev/gpu-fraction": "0.3"}, LARGE),
        ({"gpu-fraction": "0.5"}, LARGE),
        ({"giveway.dev/gpu-memory": "2G"}, SMALL),
        ({"giveway.dev/gpu-memory": "2G", "giveway.dev/shared-gpus": "false"}, GPU),
        ({"giveway.dev/gpu-memory": "2G", "giveway.dev/mig": "3g.40gb"}, LARGE),
        ({"gpu-fraction": "0.2", "giveway.dev/isolated": "true"}, LARGE),
        ({"gpu-fraction": "0.1", "giveway.dev/gpu-model": "l4"}, GPU),
        ({"gpu-memory": "900000"}, GPU),
    ]:
        assert admitted(manifest("p", keys)) == [{resource: "1"}], keys

    keys = {
        "gpu-fraction": "0.1",
        "gpu-fraction-num-devices": "3",
        "gpu-fraction-container-name": "warm",
    }
    early = manifest("p", keys, initContainers=[{"name": "warm", "image": "none"}])
    assert admitted(early) == [{GPU: "3"}, {}]
    busy = manifest("p", {"gpu-fraction": "0.1"}, asks={"cpu": "2"})
    assert admitted(busy) == [{SMALL: "1", "cpu": "2"}]
    for untouched in (
        manifest("p"),
        manifest("p", {"gpu-fraction": "half"}),
        manifest("p", {"giveway.dev/gpu-memory": "0G"}),
        manifest("p", keys),
        manifest("p", {"gpu-fraction": "0.1"}, schedulerName="kai-scheduler"),
    ):
        assert admitted(untouched) == [{}]
    assert admitted(manifest("p", {"gpu-fraction": "0.1"}, gpus=1)) == [{GPU: "1"}]
    by_label = create(cluster, manifest("label", labels={"giveway.dev/gpu-memory": "2G"})).runs(
        "n1"
    )
    assert by_label.annotations["giveway.dev/shared-gpus"] == "true"


@pytest.mark.slow
@pytest.mark.parametrize("own_cluster", [MUTATING], indirect=True, ids=["mutating"])
def test_the_policy_follows_the_fleet_after_a_reinstall_and_in_an_opted_in_namespace(own_cluster):
    cluster = own_cluster.add_nodes(1, 0, labels=MIXED, has={LARGE: "2"})
    cluster.serve()
    path = path_of("pods", cluster.namespace()) + "?dryRun=All"

    def limits(**fields):
        body = manifest("p", {"gpu-fraction": "0.1"}, **fields)
        return cluster.api.call("POST", path, body)["spec"]["containers"][0]["resources"].get(
            "limits"
        )

    eventually(lambda: limits() == {LARGE: "1"})
    cluster.plane.install_chart(completeShares=False)
    eventually(lambda: not limits())
    cluster.plane.install_chart(optInNamespaces=[cluster.namespace()])
    cluster.add_nodes(1, 0, labels=MIXED, has={SMALL: "2"})

    eventually(lambda: limits(schedulerName="kai-scheduler") == {SMALL: "1"})
    kais = manifests.job(
        "kai", gpus=0, annotations={"gpu-fraction": "0.1"}, schedulerName="kai-scheduler"
    )
    cluster.create("jobs", kais)
    cluster.pods(1, **{"job-name": "kai"})[0].runs(on="n1")


def counted_gpu(node, index):
    """A card of a driver that is set to `--consumable-shares=4`. A plain claim takes one share."""
    card = devices.shareable_gpu(node, index, memory="81559Mi")
    card["capacity"]["memory"]["requestPolicy"] |= {"default": "0"}
    card["capacity"]["memory"]["requestPolicy"]["validRange"]["min"] = "0"
    policy = {"default": "1", "validRange": {"min": "1", "max": "4", "step": "1"}}
    card["capacity"]["shares"] = {"value": "4", "requestPolicy": policy}
    return card


@pytest.mark.slow
def test_run_gets_shares_and_whole_cards_where_a_driver_counts_shares(alpha_dra):
    dra = alpha_dra
    cluster = dra.add_nodes(1, 3, card=counted_gpu).cluster
    cluster.set_policy(teams={"a": {}}).serve()
    has_published(cluster, "share")
    ann = Researcher(cluster, rights=[*RIGHTS, TEMPLATES])

    def taken(*words):
        [pod] = ann.pods_of(ann.run(*words, "--", "true"))
        assert ann.warnings == ""
        return taken_by(dra, pod.runs())

    try:
        assert [amounts for _, amounts in taken("--gpus", 1)] == [
            {"memory": "81559Mi", "shares": "4"}
        ]
        halves = dict(taken("--gpus", "2x0.5"))
        assert list(halves.values()) == [{"memory": "40779Mi", "shares": "2"}] * 2
        assert taken("--gpu-memory", "10G")[0][1] == {"memory": "10Gi", "shares": "1"}
        is_charged(cluster, 2.25)

        dra.add_partitionable_node(2)
        has_published(cluster, "3g.40gb")
        assert "mig-3g40gb" in taken("--mig", "3g.40gb")[0][0]
        assert "mig-2g20gb" in taken("--gpu-memory", "12G", "--isolated")[0][0]
        gang = ann.pods_of(ann.run("--gpus", "2x0.1", "--nodes", 2, "--", "true"), 2)
        assert [len(dra.devices_of(pod.runs())) for pod in gang] == [1, 1]
    finally:
        ann.clear_away()
