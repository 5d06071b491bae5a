"""These tests check requests that a control plane without a kubelet cannot produce."""

import msgspec
import pytest

from giveway._kube.objects.core import Pod
from giveway._kube.translate.resources import requests_of
from tests.drivers.kubernetes.harness.kubelets import GPU
from tests.drivers.kubernetes.harness.manifests import container


def requests(status=None, **spec):
    return dict(requests_of(msgspec.convert({"spec": spec, "status": status or {}}, Pod)))


def test_sidecars_count_beside_the_init_containers_after_them():
    def cpus(amount, **fields):
        return container(asks={"cpu": amount}, **fields)

    sidecar = cpus(2, restartPolicy="Always")

    assert requests(containers=[cpus(1)], initContainers=[cpus(4), sidecar]) == {"cpu": 4000}
    assert requests(containers=[cpus(1)], initContainers=[sidecar, cpus(4)]) == {"cpu": 6000}


def test_pod_level_requests_replace_cpu_but_never_gpus():
    whole = {"requests": {"cpu": "8", GPU: "4"}}

    found = requests(
        containers=[container(gpus=1, asks={"cpu": 1})], resources=whole, overhead={"cpu": "1"}
    )

    assert found == {"cpu": 9000, GPU: 1000}


@pytest.mark.parametrize(
    ("asked", "reason", "held"), [(1, "", 4), (8, "Deferred", 8), (8, "Infeasible", 4)]
)
def test_pod_being_resized_holds_the_larger_unless_that_is_infeasible(asked, reason, held):
    status = {
        "containerStatuses": [{"name": "main", "resources": {"requests": {"cpu": "4"}}}],
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
    }

    assert requests(status, containers=[container(asks={"cpu": asked})]) == {"cpu": held * 1000}


@pytest.mark.parametrize(
    ("asked", "reason", "held"), [(1, "", 4), (8, "Deferred", 8), (8, "Infeasible", 4)]
)
def test_so_does_a_pod_that_is_resized_as_a_whole(asked, reason, held):
    status = {
        "resources": {"requests": {"cpu": "4"}},
        "allocatedResources": {"cpu": "2"},
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
    }

    found = requests(status, containers=[container()], resources={"requests": {"cpu": asked}})

    assert found == {"cpu": held * 1000}


def test_templates_pod_level_limit_stands_for_a_request_that_nothing_states():
    whole = {"limits": {"cpu": "8", "memory": "2"}}

    found = requests(containers=[container(asks={"cpu": 1})], resources=whole)

    assert found == {"cpu": 1000, "memory": 2000}
