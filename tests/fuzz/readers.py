"""Each function here reads one kind of outside input, and uses it as its command would."""

import asyncio
import json
from pathlib import Path
from unittest import mock

import msgspec

from giveway import whatif
from giveway._audit.readers.cluster import fleet_of_cluster
from giveway._audit.readers.exporter import fleet_of_exporter
from giveway._audit.readers.files import SavedFiles
from giveway._audit.readers.slurm import fleet_of_slurm
from giveway._audit.report import audit
from giveway._drivers.kubernetes.driver import WATCHED, KubernetesDriver
from giveway._drivers.kubernetes.status.report import status_of
from giveway._drivers.kubernetes.sync import pod_parser
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._kube.client import informer
from giveway._kube.client.kubeconfig import load_config
from giveway._kube.stored.binding_record import Signer
from giveway._model.resources import Device, Node
from giveway._policy.advice import fleet_warnings, policy_warnings
from giveway._policy.clashes import find_clashes
from giveway._policy.load import load_policy
from giveway._policy.prices import Prices
from giveway._policy.schema import Policy
from giveway._service.policy_file import PolicyFile
from giveway._slurm.nodes import node_from
from giveway._sources.files.kubectl import kind_of
from giveway._sources.history.fleets import read_fleet
from giveway._sources.history.kube_state import read_kube_state
from giveway._sources.slurm.nodes import ListedNodes
from giveway._sources.telemetry import prometheus
from giveway._sources.telemetry.snapshots import snapshot_of
from tests.fuzz.samples import NOW

_KINDS = {str(kind): kind for kind in WATCHED}


def printable(result):
    """A valid result can be printed as JSON, which has no NaN and no half of a character."""
    json.dumps(msgspec.to_builtins(result), allow_nan=False, ensure_ascii=False).encode()
    return result


def policy(name):
    read = load_policy(Path(name))
    printable([read, policy_warnings(read), fleet_warnings(read, {"*": 8000, "H100": 8000})])
    printable(list(find_clashes(read.reservations, [Node("n0", (Device("H100"),) * 4)], 0)))
    return read


def kubeconfig(name):
    """It is only read. Nothing connects to its server, or runs its plugin."""
    return printable(load_config(Path(name)))


def history(name):
    return printable(whatif.simulate(name, nodes="2x8", sizing=False))


def fleet(name):
    return printable(read_fleet(name))


def quotas(name):
    return printable(whatif.policy_from(name))


SLURM_NODE = node_from(
    ["gpu04", "gpu", "mixed", "30/2/0/32", "256000", "0", "gpu:a100:4", "gpu:a100:1", "", "", ""]
)


def audited(name):
    saved = SavedFiles()
    usual = Policy()
    saved.read(name)
    telemetry = snapshot_of(saved.samples, NOW) if saved.has_telemetry else None
    if not saved.slurm.is_empty:
        saved.slurm.nodes = saved.slurm.nodes or ListedNodes([SLURM_NODE])
        found = fleet_of_slurm(saved.slurm, usual, telemetry, title=name, window=None)
    elif telemetry and not saved.has_cluster:
        found = fleet_of_exporter(telemetry, NOW, 5)
    else:
        found = fleet_of_cluster(saved.objects, usual, telemetry, title=name, at=NOW)
    return printable(audit(found, usual.idle, Prices.of_policy(usual)))


def from_prometheus(answer):
    """Every query gets this answer, and none is sent."""
    access = prometheus.PrometheusAccess("http://127.0.0.1:1")

    async def post(*_):
        return prometheus._Response(200, answer, retry_after=0)

    async def read():
        async with prometheus.Prometheus(access) as source:
            telemetry = await source.read(prometheus.QueryRange(NOW - 60, 60, 1), in_full=True)
        printable(
            audit(fleet_of_exporter(telemetry, NOW, 5), Policy().idle, Prices.of_policy(Policy()))
        )
        return await read_kube_state(access, NOW - 3600, NOW)

    with (
        mock.patch.object(prometheus.Prometheus, "_post", post),
        mock.patch.object(prometheus, "check_access"),
    ):
        found = asyncio.run(read())
    return printable([found.records, found.fleet])


def scheduled(objects):
    """The scheduler's status after two steps, once it has been sent these objects."""
    cluster = informer.InformerCache(None, WATCHED)
    for raw in objects:
        kind = _KINDS[kind_of(raw)]
        cluster.store(kind, informer._decode(kind, _as_sent(raw)), gone=False)
    driver = KubernetesDriver(cluster, PolicyFile(None), Signer(b"key", 0), RestartHistory())

    async def step_twice():
        driver.loop.step()
        driver.loop.step()

    # The last resort would hide a fault in reading a pod.
    with (
        mock.patch.object(pod_parser.log, "exception", _raise_it),
        mock.patch.object(driver, "is_ready", return_value=True),
    ):
        asyncio.run(step_twice())
    assert driver.loop.steps == 2
    return printable(status_of(driver, {}, [])), driver.pods.by_id


def _as_sent(raw):
    """An API server sends only true JSON, with whole numbers of 64 bits at most."""
    plain = json.loads(
        json.dumps(raw),
        parse_int=lambda text: max(-(2**63), min(int(text), 2**63 - 1)),
        parse_constant=lambda _: None,
    )
    return json.dumps(plain, ensure_ascii=False).encode(errors="replace")


def _raise_it(*_):
    raise
