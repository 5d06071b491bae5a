"""The writes go by the fields that a control plane keeps, whichever of its features are on."""

import pytest

from tests.drivers.kubernetes.execute.claims.obstacles import Obstacles
from tests.drivers.kubernetes.fixtures import with_devices
from tests.drivers.kubernetes.harness import devices
from tests.drivers.kubernetes.harness.proxy import Proxy
from tests.support import eventually

pytestmark = pytest.mark.slow

BETA = ("DRAAdminAccess", "DRAPrioritizedList", "DRAResourceClaimDeviceStatus")
ONLY_THE_CORE = ["--feature-gates=" + ",".join(f"{gate}=false" for gate in BETA)]
EXTENDED = "--feature-gates=DRAExtendedResource=true"
STRICT_OWNERS = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement"


@pytest.mark.parametrize("own_cluster", [ONLY_THE_CORE], indirect=True, ids=["core"])
def test_with_every_optional_feature_off_a_claim_is_written_and_given_back(own_cluster):
    def card(node, index):
        conditions = {"bindingConditions": ["a.b/ok"], "bindingFailureConditions": ["a.b/failed"]}
        return devices.gpu(node, index, **conditions)

    with with_devices(own_cluster) as dra, Proxy(own_cluster.plane) as proxy:
        obstacles = Obstacles(proxy)
        obstacles.before["p", "bind"] = lambda: 422
        dra.add_nodes(1, card=card).cluster.serve(kubeconfig=proxy.kubeconfig)

        dra.submit("p", named=[dra.claim("p")]).runs()
        own_cluster.submit("made", 1).waits("Unschedulable")

        assert dra.allocations.was_freed("p")
        assert obstacles.passed["made"] == []


@pytest.mark.parametrize("own_cluster", [[EXTENDED, STRICT_OWNERS]], indirect=True, ids=["strict"])
def test_a_class_that_outlasts_its_gate_binds_no_pod_without_a_device(own_cluster):
    plane = own_cluster.plane
    with with_devices(own_cluster) as dra:
        dra.add_nodes(1).cluster.serve()
        first = own_cluster.submit("first", 1).runs()
        own_cluster.schedulers[-1].stop()
        plane.end("kube-apiserver")
        plane.api_flags = [STRICT_OWNERS]
        plane.start_api_server()
        own_cluster.serve()

        own_cluster.submit("second", 1).waits("BindRefused", "DRAExtendedResource off")

        eventually(lambda: len(dra.api.items("resourceclaims")) == 1)
        assert len(dra.devices_of(first)) == 1
