"""Reading whatever an audit has been pointed at."""

import contextlib
import math
import time
from typing import NamedTuple

import aiohttp
from yarl import URL

from giveway._audit.cluster import Cluster
from giveway._audit.exporter import fleet_of_exporter
from giveway._audit.files import Saved
from giveway._audit.fleet import Fleet
from giveway._audit.machine import ThisMachine, read_cards
from giveway._kube.client.api import Api
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import ClusterConfig, load_config
from giveway._kube.objects import kinds
from giveway._policy.schema import Policy
from giveway._protocol.client import ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import find_home
from giveway._sources.files.http_body import read_body
from giveway._sources.telemetry.prometheus import Prometheus, PrometheusAccess, QueryRange
from giveway._sources.telemetry.series import Telemetry
from giveway._sources.telemetry.snapshots import MAX_SCRAPE_MIB, snapshot_of

_FINE_SPANS, _COARSE_SPANS = 24, 96
_SHORTEST_SPAN = 120
_SCRAPE_WITHIN = 30


class Sources(NamedTuple):
    files: list[str]
    target: ClusterConfig | None
    scrapes: list[str]
    prometheus: PrometheusAccess | None
    window: float


def history_of(now: float, window: float, after: float) -> list[QueryRange]:
    """In fine steps for the span that decides idleness, and before it in coarse ones."""
    length = max(math.ceil(after / _FINE_SPANS), min(_SHORTEST_SPAN, math.ceil(after)))
    spans = math.ceil(after / length)
    fine = QueryRange(int(now) - length * spans, length, spans)
    rest = window - length * spans
    length = max(length, math.ceil(rest / _COARSE_SPANS))
    spans = max(0, round(rest / length))
    return [QueryRange(fine.since - length * spans, length, spans), fine]


async def gather(sources: Sources, policy: Policy) -> Fleet:
    saved, target = Saved(), sources.target
    for name in sources.files:
        saved.read(name)
    for name in sources.scrapes:
        if name.startswith(("http://", "https://")):
            saved.take(await _scrape(name), str(URL(name).with_user(None)))
        else:
            saved.read(name)
    objects = saved.objects
    if objects.seen and target:
        raise UserError("there is both a saved cluster and a live one. Audit one at a time.")
    if saved.has_telemetry and sources.prometheus:
        raise UserError("there is both a scrape and --prometheus. Give one of them.")
    at = min(saved.at, time.time()) if objects.seen else time.time()
    telemetry = snapshot_of(saved.samples, at) if saved.has_telemetry else None
    if sources.prometheus:
        async with Prometheus(sources.prometheus) as prometheus:
            steps = history_of(at, sources.window, policy.idle.after)
            telemetry = await prometheus.read(*steps, in_full=True)
    if telemetry and not telemetry.all_series():
        telemetry.warnings.append("there is no series of dcgm-exporter's for that time.")
    if not (objects.seen or target):
        if fleet := await _without_a_cluster(telemetry, at):
            return fleet
        target = _usual_cluster()
    title = (
        ", ".join(name.rpartition("/")[2] for name in sources.files if name != "-")
        or "a saved cluster"
    )
    if target:
        async with Api(Credentials(target)) as api:
            await objects.read(api)
            title = f"the cluster at {api.address}"
    fleet = Cluster(objects, policy, at).fleet(title, telemetry)
    if not fleet.gpus:
        listed = any(objects.all(kinds.NODES))
        cause = "none of its nodes has a GPU" if listed else "no node is listed"
        mend = "Check the device plugin." if listed else "Save: kubectl get nodes,pods -A -o json"
        raise UserError(f"{title}: {cause}. {mend}")
    return fleet


async def _without_a_cluster(telemetry: Telemetry | None, at: float) -> Fleet | None:
    readings, status = await read_cards(), None
    with contextlib.suppress(UserError):
        status = ask(find_home(), "status")
    machine = ThisMachine(readings, status)
    if telemetry and not machine.is_in(telemetry):
        if not telemetry.all_series():
            raise UserError(
                "there is no series of dcgm-exporter's there. Check the file or address."
            )
        return fleet_of_exporter(telemetry, at)
    if readings[-1].error and not readings[-1].absent and not status:
        raise UserError(
            f"this machine's GPUs cannot be read: {readings[-1].error}. Check nvidia-smi."
        )
    fleet = machine.fleet(telemetry)
    return fleet if fleet.gpus else None


def _usual_cluster() -> ClusterConfig:
    try:
        return load_config(None)
    except UserError:
        raise UserError(
            "this machine has no NVIDIA GPU, and kubectl has no cluster. Give --kubeconfig, "
            "or a file saved with: kubectl get nodes,pods -A -o json"
        ) from None


async def _scrape(url: str) -> bytes:
    try:
        timeout = aiohttp.ClientTimeout(total=_SCRAPE_WITHIN)
        async with aiohttp.ClientSession(timeout=timeout) as session, session.get(url) as answer:
            if answer.status != 200:
                cause = f"it answers {answer.status}"
            elif (body := await read_body(answer, MAX_SCRAPE_MIB << 20)) is None:
                cause = f"its answer is larger than {MAX_SCRAPE_MIB} MiB"
            else:
                return body
    except (aiohttp.ClientError, OSError, ValueError) as error:
        cause = (isinstance(error, OSError) and str(error)) or type(error).__name__
    raise UserError(f"--dcgm: {cause}. Give an exporter's URL, as in http://HOST:9400/metrics.", 69)
