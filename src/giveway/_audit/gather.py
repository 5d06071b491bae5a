"""This module reads whatever an audit has been pointed at, and builds a Fleet from it."""

import math
import time
from typing import NamedTuple

import aiohttp
from yarl import URL

from giveway._audit.fleet import Fleet
from giveway._audit.readers.cluster import fleet_of_cluster
from giveway._audit.readers.exporter import fleet_of_exporter
from giveway._audit.readers.files import SAVE_COMMAND, SavedFiles
from giveway._audit.readers.machine import ThisMachine, sample_gpus
from giveway._audit.readers.slurm import fleet_of_slurm
from giveway._kube.client.api import Api
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import ClusterConfig, load_config
from giveway._kube.objects import kinds
from giveway._policy.schema import Policy
from giveway._protocol.client import ask
from giveway._protocol.errors import UserError
from giveway._protocol.home import find_home
from giveway._protocol.http_proxy import proxy_for
from giveway._service.reports import Report
from giveway._slurm.cluster import Cluster
from giveway._sources.files.http_body import read_body
from giveway._sources.slurm.state import read_live
from giveway._sources.telemetry.prometheus import Prometheus, PrometheusAccess, QueryRange
from giveway._sources.telemetry.series import Telemetry
from giveway._sources.telemetry.snapshots import MAX_SCRAPE_MIB, snapshot_of

_DEFAULT_WINDOW = 7 * 86400
_FINE_SPANS = 24
_COARSE_SPANS = 96
_MIN_SPAN_SECONDS = 120
_SCRAPE_TIMEOUT = 30


class Sources(NamedTuple):
    """These are the things that the user has named for an audit to read."""

    files: list[str]
    cluster: ClusterConfig | None
    scrapes: list[str]
    """The files or URLs of dcgm-exporter's output."""
    prometheus: PrometheusAccess | None
    window: float | None
    """How many seconds of history to read, if that was stated."""
    slurm: bool = False
    """Whether Slurm is named. Unless some files are Slurm's, the live cluster is meant."""


async def gather(sources: Sources, policy: Policy) -> Fleet:
    """Read the named cluster; else this machine, or an exporter's GPUs; else kubectl's cluster."""
    saved = await _read_files(sources)
    is_slurm = sources.slurm or not saved.slurm.is_empty
    if is_slurm and (saved.has_cluster or sources.cluster):
        raise UserError("both Slurm and Kubernetes were given. Audit one at a time.")
    if saved.has_cluster and sources.cluster:
        raise UserError("both a saved cluster and a live one were given. Audit one at a time.")
    if saved.has_telemetry and sources.prometheus:
        raise UserError("both a scrape and --prometheus were given. Give only one of them.")
    if is_slurm:
        return await _gather_slurm(sources, saved, policy)
    if sources.window and not sources.prometheus:
        raise UserError("--window needs --prometheus, which has the history. Add that.")
    at = min(saved.saved_at, time.time()) if saved.has_cluster else time.time()
    telemetry = await _read_telemetry(sources, saved, at, policy)

    config = sources.cluster
    if not saved.has_cluster and not config:
        if fleet := await _fleet_without_cluster(telemetry, at, policy):
            return fleet
        config = _default_cluster()

    title = _title_of_files(sources)
    if config:
        async with Api(Credentials(config)) as api:
            await saved.objects.list_from(api)
            title = f"the cluster at {api.address}"
    fleet = fleet_of_cluster(saved.objects, policy, telemetry, title=title, at=at)
    if fleet.gpus:
        return fleet
    if any(saved.objects.all(kinds.NODES)):
        raise UserError(
            f"{title}: none of its nodes has a GPU. Check the device plugin or the DRA driver. "
            "A saved cluster with DRA needs its resourceslices too."
        )
    raise UserError(f"{title}: no node is listed. Save the cluster with: {SAVE_COMMAND}")


async def _gather_slurm(sources: Sources, saved: SavedFiles, policy: Policy) -> Fleet:
    state, window = saved.slurm, sources.window
    title = _title_of_files(sources)
    if state.is_empty:
        window = window or _DEFAULT_WINDOW
        has_telemetry = saved.has_telemetry or sources.prometheus is not None
        state = read_live(Cluster(), window, with_indexes=has_telemetry)
        title = f"the Slurm cluster {state.name}"
    telemetry = await _read_telemetry(sources, saved, min(state.at, time.time()), policy)
    return fleet_of_slurm(state, policy, telemetry, title=title, window=window)


def _title_of_files(sources: Sources) -> str:
    names = [name.rpartition("/")[2] for name in sources.files if name != "-"]
    return ", ".join(names) or "a saved cluster"


async def _read_files(sources: Sources) -> SavedFiles:
    saved = SavedFiles()
    for name in sources.files:
        saved.read(name)
    for name in sources.scrapes:
        if name.startswith(("http://", "https://")):
            content = await _scrape(name)
            saved.read_bytes(content, source=str(URL(name).with_user(None)))
        else:
            saved.read(name)
    saved.lists.check_pages()
    return saved


async def _scrape(url: str) -> bytes:
    timeout = aiohttp.ClientTimeout(total=_SCRAPE_TIMEOUT)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, proxy=proxy_for(url)) as session,
            session.get(url) as response,
        ):
            if response.status != 200:
                raise _scrape_error(f"it answers {response.status}")
            body = await read_body(response, MAX_SCRAPE_MIB << 20)
    except OSError as error:
        raise _scrape_error(str(error) or type(error).__name__) from None
    except (aiohttp.ClientError, ValueError) as error:
        # The text of these can quote the URL, with its password.
        raise _scrape_error(type(error).__name__) from None
    if body is None:
        raise _scrape_error(f"its answer is larger than {MAX_SCRAPE_MIB} MiB")
    return body


def _scrape_error(cause: str) -> UserError:
    return UserError(
        f"--dcgm: {cause}. Give an exporter's URL, as in http://HOST:9400/metrics.", 69
    )


async def _read_telemetry(
    sources: Sources, saved: SavedFiles, at: float, policy: Policy
) -> Telemetry | None:
    if sources.prometheus:
        ranges = _query_ranges(at, sources.window or _DEFAULT_WINDOW, policy.idle.after)
        async with Prometheus(sources.prometheus) as prometheus:
            telemetry = await prometheus.read(*ranges, in_full=True)
    elif saved.has_telemetry:
        telemetry = snapshot_of(saved.samples, at)
    else:
        return None
    if not telemetry.all_series():
        telemetry.warnings.append("no dcgm-exporter series was found for that time.")
    return telemetry


def _query_ranges(now: float, window: float, idle_after: float) -> list[QueryRange]:
    """Divide the window: finely for the recent time that decides idleness, and coarsely before."""
    shortest = min(_MIN_SPAN_SECONDS, math.ceil(idle_after))
    fine_length = max(math.ceil(idle_after / _FINE_SPANS), shortest)
    fine_count = math.ceil(idle_after / fine_length)
    fine = QueryRange(int(now) - fine_length * fine_count, fine_length, fine_count)

    rest = window - fine_length * fine_count
    coarse_length = max(fine_length, math.ceil(rest / _COARSE_SPANS))
    coarse_count = max(0, round(rest / coarse_length))
    coarse = QueryRange(fine.since - coarse_length * coarse_count, coarse_length, coarse_count)
    return [coarse, fine]


async def _fleet_without_cluster(
    telemetry: Telemetry | None, at: float, policy: Policy
) -> Fleet | None:
    """Return this machine's fleet, unless the telemetry is of other GPUs. None if it has no GPU."""
    readings = await sample_gpus()
    status = _server_status()
    machine = ThisMachine(readings, status)
    if telemetry and not machine.appears_in(telemetry):
        if not telemetry.all_series():
            raise UserError("no dcgm-exporter series was found there. Check the file or address.")
        return fleet_of_exporter(telemetry, at, policy.idle.below)
    latest = readings[-1]
    if latest.error and not latest.absent and not status:
        raise UserError(f"this machine's GPUs cannot be read: {latest.error}. Check nvidia-smi.")
    fleet = machine.fleet(telemetry)
    return fleet if fleet.gpus else None


def _server_status() -> Report | None:
    """Return the status of this machine's Giveway server, if one is running."""
    try:
        return ask(find_home(), "status")
    except UserError:
        return None


def _default_cluster() -> ClusterConfig:
    try:
        return load_config(None)
    except UserError:
        raise UserError(
            "this machine has no NVIDIA GPU, and kubectl has no cluster. Give --kubeconfig, "
            f"--slurm, or a file saved with: {SAVE_COMMAND}"
        ) from None
