"""Finding and reading what a comparison is made from."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from giveway._drivers.replay.outcome import actual_runs
from giveway._drivers.replay.step_function import StepFunction
from giveway._policy.load import load_policy
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.fleets import check_fleet_size, read_fleet
from giveway._sources.history.formats import parse_history
from giveway._sources.records import FleetSpec, History
from giveway.whatif._names import DEFAULT_POLICY, ONLY_POLICY, RESERVED

if TYPE_CHECKING:
    from giveway._sources.telemetry.prometheus import PrometheusAccess

_MONTH, _LONGEST_WINDOW = 30 * 86400, 400 * 86400
_SQLITE = b"SQLite format 3\0"


def read_history(
    source: "str | PrometheusAccess", dates: DateOrder | None = None, window: float | None = None
) -> History:
    """`source` is a file, a ledger or a Prometheus."""
    if isinstance(source, str) and not is_ledger(source):
        if window:
            raise UserError("--window is for Prometheus or a ledger, and a file is read whole.")
        with TextFile(source) as file:
            return parse_history(file, dates)
    if isinstance(source, str):
        from giveway._store.ledger.connection import Ledger
        from giveway.whatif._ledger import read_ledger

        with contextlib.closing(Ledger(source)) as ledger:
            return read_ledger(ledger, time.time() - window if window else 0)
    from giveway._sources.history.kube_state import read_kube_state

    if (window := window or _MONTH) > _LONGEST_WINDOW:
        raise UserError("--window may be 400d at most. Shorten it.")
    reading = read_kube_state(source, int(time.time() - window), int(time.time()))
    # In a thread, since a notebook has an event loop running already.
    with ThreadPoolExecutor(1) as aside:
        return aside.submit(asyncio.run, reading).result()


def is_ledger(source: str) -> bool:
    if source.lower().startswith(("http://", "https://")):
        raise UserError("the history is a web address. Save it, or give it as --prometheus URL.")
    with contextlib.suppress(OSError, ValueError):
        if Path(source).is_file():
            with Path(source).open("rb") as file:
                return file.read(len(_SQLITE)) == _SQLITE
    return "://" in source


def fleet_for(history: History, nodes: str | None) -> FleetSpec:
    if fleet := read_fleet(nodes) if nodes else history.fleet:
        check_fleet_size(fleet, history.source)
        return fleet
    peak = math.ceil(peak_gpus(history))
    raise UserError(
        f"{history.source} lists no nodes. Give --nodes with a file of them, or as nodes x GPUs. "
        f"Its jobs take up to {peak:,} GPUs at once, as in --nodes {-(-peak // 8) or 1}x8."
    )


def peak_gpus(history: History) -> float:
    spans = ((*run, each.request.gpus) for each in history.records for run in actual_runs(each))
    return float(StepFunction.of_spans(spans).values.max())


def read_policies(files: Sequence[str]) -> dict[str, Policy]:
    """By the names that they are shown under."""
    files = list(dict.fromkeys(files)) or [DEFAULT_POLICY]
    stems = Counter([*RESERVED, *(Path(file).stem for file in files)])
    policies = {}
    for file in files:
        name = Path(file).stem if stems[Path(file).stem] == 1 else f"policy {file}"
        is_default = file == DEFAULT_POLICY and not Path(file).is_file()
        policy = Policy() if is_default else load_policy(Path(file))
        policies[name if len(files) > 1 else ONLY_POLICY] = policy
    return policies
