"""These fixtures give a test a real control plane, and a cluster of its own on it."""

import contextlib

import pytest

from tests.drivers.kubernetes.harness.cluster import Cluster
from tests.drivers.kubernetes.harness.control_plane import BINARIES, ControlPlane, missing_programs
from tests.drivers.kubernetes.harness.dra import ALPHA_GATES, Dra
from tests.drivers.kubernetes.harness.proxy import Proxy
from tests.drivers.kubernetes.harness.webhook import Webhook
from tests.support import lacking


@pytest.fixture(scope="session")
def programs():
    if missing := missing_programs():
        lacking(f"Kubernetes: {BINARIES} has no {', '.join(missing)}. See 'make kubernetes'")


@pytest.fixture(scope="session")
def plane(programs, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@contextlib.contextmanager
def _checked(cluster):
    try:
        yield cluster
    finally:
        logs = "\n".join(scheduler.log for scheduler in cluster.schedulers)
        print(logs[-6000:])
        cluster.clear_away()
    assert not cluster.kubelets.over_commits
    assert "Traceback" not in logs
    assert cluster.expects_refusals or not ("is forbidden" in logs or "write was refused" in logs)


@pytest.fixture
def cluster(plane, tmp_path):
    with _checked(Cluster(plane, tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def own_cluster(programs, tmp_path, request):
    """For a test that changes the control plane itself. A parameter is the API server's flags."""
    flags = getattr(request, "param", ())
    with (
        ControlPlane(tmp_path, api_flags=flags) as plane,
        _checked(Cluster(plane, tmp_path)) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="session")
def alpha_plane(programs, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("alpha"), **ALPHA_GATES) as plane:
        yield plane


@contextlib.contextmanager
def with_devices(cluster):
    dra = Dra(cluster)
    try:
        yield dra
        dra.check()
    finally:
        for scheduler in cluster.schedulers:
            scheduler.kill()
        dra.clear_away()


@pytest.fixture
def dra(cluster):
    with with_devices(cluster) as dra:
        yield dra


@pytest.fixture
def alpha_dra(alpha_plane, tmp_path):
    """As `dra`, on a control plane that has the features which are alpha in 1.34."""
    with _checked(Cluster(alpha_plane, tmp_path)) as cluster, with_devices(cluster) as dra:
        yield dra


@pytest.fixture
def kube_scheduler(plane):
    plane.start_kube_scheduler()
    yield
    plane.end("kube-scheduler")


@pytest.fixture
def proxy(plane):
    with Proxy(plane) as proxy:
        yield proxy


@pytest.fixture
def webhook(cluster):
    with Webhook(cluster) as webhook:
        yield webhook
