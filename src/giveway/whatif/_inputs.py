"""This module reads what a comparison needs: a history, a fleet and some policies."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from giveway._drivers.replay.outcome import actual_runs
from giveway._drivers.replay.step_function import StepFunction
from giveway._policy.load import parse_policy, read_policy_bytes
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._protocol.units import MAX_NODES, count_of
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.fleets import check_fleet_size, read_fleet
from giveway._sources.history.formats import parse_history
from giveway._sources.records import FleetSpec, History, RecordedRequest
from giveway._text import decode_text
from giveway.whatif._schedulers import BUILT_IN, DEFAULT_POLICY, ONLY_POLICY

# SQLAlchemy, aiohttp and asyncio are slow to load, so only the readers that need them import them.
if TYPE_CHECKING:
    from giveway._sources.telemetry.prometheus import PrometheusAccess

_DEFAULT_WINDOW = 30 * 86400
_MAX_WINDOW = 400 * 86400
_USUAL_NODE = 8
"""The GPUs in each node of a fleet that is suggested."""
_SQLITE_HEADER = b"SQLite format 3\0"
_NO_WINDOW = "--window is only for Prometheus or a ledger. A file is read whole."
_TWO_HISTORIES = (
    "a file, --ledger and --prometheus are each a history. Give one. Only sacct's output goes with "
    "--prometheus, which then adds the jobs' use of their GPUs."
)

T = TypeVar("T")


def read_history(
    source: "str | PrometheusAccess",
    dates: DateOrder | None = None,
    window: float | None = None,
    *,
    with_use: bool = True,
) -> History:
    """Read a file, a ledger or a Prometheus. `window` is how many seconds to look back.

    Without `with_use`, Prometheus is not asked how busy the jobs were, which takes long.
    """
    if not isinstance(source, str):
        return _read_from_prometheus(source, window or _DEFAULT_WINDOW, with_use=with_use)
    if is_ledger(source):
        return _read_from_ledger(source, window)
    if window:
        raise UserError(_NO_WINDOW)
    with TextFile(source) as file:
        return parse_history(file, dates)


def read_measured_sacct(
    source: str,
    access: "PrometheusAccess",
    nodes: str | None,
    dates: DateOrder | None = None,
    window: float | None = None,
) -> History:
    """Read sacct's output, and its jobs' use of their GPUs from Prometheus."""
    from giveway._sources.history.slurm_use import add_slurm_use, runs_to_measure

    if is_ledger(source):
        raise UserError(_TWO_HISTORIES)
    if window:
        raise UserError(_NO_WINDOW)
    with TextFile(source) as file:
        history = parse_history(file, dates)
        if not history.format.startswith("sacct"):
            raise UserError(_TWO_HISTORIES)
        runs = runs_to_measure(file)
    history.fleet = fleet_for(history, nodes)
    history.fleet_source = nodes
    _wait_for(add_slurm_use(history, runs, history.fleet, access))
    return history


def is_ledger(source: str) -> bool:
    """Return whether this is an SQLite file or a database's URL. A web address is an error."""
    if source.lower().startswith(("http://", "https://")):
        raise UserError("the history is a web address. Save it, or give it as --prometheus URL.")
    with contextlib.suppress(OSError, ValueError):
        if Path(source).is_file():
            with Path(source).open("rb") as file:
                return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return "://" in source


def _read_from_ledger(source: str, window: float | None) -> History:
    from giveway._store.ledger.connection import Ledger
    from giveway.whatif._ledger import read_ledger

    with contextlib.closing(Ledger(source)) as ledger:
        return read_ledger(ledger, since=time.time() - window if window else 0)


def _read_from_prometheus(access: "PrometheusAccess", window: float, *, with_use: bool) -> History:
    from giveway._sources.history.kube_state import read_kube_state

    if window > _MAX_WINDOW:
        raise UserError("--window may be 400d at most. Shorten it.")
    now = time.time()
    return _wait_for(read_kube_state(access, int(now - window), int(now), with_use=with_use))


def _wait_for(reading: Coroutine[Any, Any, T]) -> T:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    # This runs in a thread of its own, since a notebook has an event loop running already.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, reading).result()


def fleet_for(history: History, nodes: str | None) -> FleetSpec:
    """Return the fleet that `--nodes` names, or else the history's own."""
    if nodes and nodes != history.fleet_source:
        return read_fleet(nodes)
    if history.fleet:
        check_fleet_size(history.fleet, history.source)
        return history.fleet
    raise UserError(f"{history.source} lists no nodes. {_advice_on_nodes(history)}")


def _advice_on_nodes(history: History) -> str:
    """Suggest a value of --nodes that holds every job, if the shorthand has one."""
    requests = {record.request for record in history.records}
    if any(request.topology and request.topology.required for request in requests):
        return "Its jobs require a topology, so give --nodes with a file that has those columns."
    advice = "Give --nodes with a file of them, or as nodes x GPUs."
    peak = math.ceil(peak_gpus(history))
    widest = max(map(_nodes_to_hold, requests))
    count = max(1, widest, math.ceil(peak / _USUAL_NODE))
    if count > MAX_NODES:
        return f"{advice} Its jobs take up to {peak:,} GPUs at once. Replay a part of them."
    need = f"Its jobs take up to {count_of(peak, 'GPU')} at once"
    if count == widest > 1:
        need += f", and one needs {widest:,} nodes"
    return f"{advice} {need}, so try --nodes {count}x{_USUAL_NODE}."


def _nodes_to_hold(request: RecordedRequest) -> int:
    """Return how many nodes of the usual size are enough for one job."""
    gpus = math.ceil(request.gpus)
    if not request.pods:
        return max(min(request.nodes, gpus), math.ceil(gpus / _USUAL_NODE))
    largest = max(math.ceil(pod.gpus) for pod in request.pods)
    if largest > _USUAL_NODE:
        return sum(map(_nodes_to_hold, request.pods))
    return math.ceil(len(request.pods) / (_USUAL_NODE // max(1, largest)))


def peak_gpus(history: History) -> float:
    """Return the most GPUs that the history's jobs held at once."""
    held = StepFunction.of_spans(
        (start, end, record.request.gpus)
        for record in history.records
        for start, end in actual_runs(record)
    )
    return float(held.values.max())


def read_policies(files: Sequence[str]) -> dict[str, Policy]:
    """Return each policy by its name in the report, which is its file's stem if that is unique."""
    files = list(dict.fromkeys(files)) or [DEFAULT_POLICY]
    if len(files) == 1:
        return {ONLY_POLICY: _read_policy(files[0])}
    uses = Counter([*BUILT_IN, *(Path(file).stem for file in files)])
    policies = {}
    for file in files:
        stem = Path(file).stem
        name = stem if uses[stem] == 1 else f"policy {file}"
        policies[name] = _read_policy(file)
    return policies


def read_policy_text(file: str) -> str:
    if file == DEFAULT_POLICY and not Path(file).is_file():
        return ""
    return decode_text(read_policy_bytes(Path(file)))


def _read_policy(file: str) -> Policy:
    return parse_policy(read_policy_text(file), file)
