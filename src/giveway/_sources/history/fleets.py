"""This module reads a fleet, from a shorthand such as `16x8` or from any file that lists nodes."""

import os
import re
from functools import partial

from giveway._model.constraints import Labels
from giveway._model.resources import ALL_MODELS, LEVELS, UNLIMITED, WHOLE, Device, Node
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._protocol.units import MAX_GPUS_PER_NODE, MAX_NODE_NAME_LENGTH, MAX_NODES
from giveway._slurm.hostlist import expand_hostlist
from giveway._sources.files.columns import Column
from giveway._sources.files.documents import has_key
from giveway._sources.files.table import MissingColumnError, Row, Table
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.csv_jobs import (
    CPUS,
    GPU_HEADINGS,
    GPU_MEMORY,
    MEMORY,
    note_on_bad_memory,
)
from giveway._sources.history.wrong_files import fail_if_known_kind
from giveway._sources.records import FleetSpec
from giveway._sources.slurm.jobs import is_sacct
from giveway._sources.slurm.nodes import is_slurm_nodes, read_slurm_nodes

_MAX_GPUS = 1_000_000
_WHAT_LISTS_NODES = (
    "Give --nodes a CSV of nodes, or what 'scontrol show nodes' or 'kubectl get nodes -o json' "
    "prints."
)
_SHORTHAND_START = re.compile(r"\s*[0-9]+ ?([xX\u00d7*]|$)")
_SHORTHAND_GROUP = re.compile(
    r"\s*(?P<nodes>[0-9]{1,9}) ?[x\u00d7*] ?(?P<gpus>[0-9]{1,9})(?:[: ]\s*(?P<model>[^,+*]+?))?\s*",
    re.IGNORECASE,
)
_COLUMNS = {
    "node": Column("node node_name host host_name name machine server node_id sn"),
    "gpus": Column(f"{GPU_HEADINGS} gpus_per_node gpu cards", is_amount=True),
    "model": Column("model gpu_model gpu_type accelerator"),
    "cpus": CPUS,
    "memory": MEMORY,
    "gpu_memory": GPU_MEMORY,
    "count": Column("count nodes quantity node_count", is_amount=True),
    "owner": Column("owner team"),
    **{level: Column(level) for level in LEVELS},
}


def read_fleet(name: str) -> FleetSpec:
    """Return the fleet that a value of `--nodes` names."""
    if _SHORTHAND_START.match(name) and not os.path.exists(name):
        fleet = _parse_shorthand(name)
    else:
        with TextFile(name) as file:
            fleet = _parse_file(file)
    check_fleet_size(fleet, name)
    return fleet


def check_fleet_size(fleet: FleetSpec, source: str) -> None:
    if len(fleet.nodes) > MAX_NODES or fleet.gpus > _MAX_GPUS:
        raise UserError(
            f"{source}: the fleet has more than {MAX_NODES:,} nodes or {_MAX_GPUS:,} GPUs. "
            "Replay a part of it."
        )


def _parse_file(file: TextFile) -> FleetSpec:
    if not file.head:
        file.fail(f"it is empty. {_WHAT_LISTS_NODES}")
    if has_key(file, ["apiVersion"]):
        # This brings in aiohttp, which is slow to load.
        from giveway._sources.history.saved_pods import SavedCluster

        fleet = SavedCluster(file).fleet()
        if fleet is None:
            file.fail("no node in it has a GPU. Save them with: kubectl get nodes -o json")
        return fleet
    if is_slurm_nodes(file):
        return read_slurm_nodes(file)
    try:
        return _parse_csv(file)
    except MissingColumnError:
        if is_sacct(file):
            file.fail(f"this is a history of jobs. {_WHAT_LISTS_NODES}")
        fail_if_known_kind(file)
        raise


def _parse_shorthand(text: str) -> FleetSpec:
    """Parse groups of nodes, as in `4x8:H100,12x4:A100`."""
    invalid = UserError(
        f"--nodes {one_line(text)} is neither a file nor a fleet of up to "
        f"{MAX_NODES:,} nodes, each with 1 to {MAX_GPUS_PER_NODE:,} GPUs. "
        "Write 16x8 for 16 nodes of 8 GPUs, or 4x8:H100,12x4:A100."
    )
    nodes: list[Node] = []
    for group in re.split("[,+]", text):
        match = _SHORTHAND_GROUP.fullmatch(group)
        if not match:
            raise invalid
        count = int(match["nodes"])
        gpus = int(match["gpus"])
        if not (0 < count <= MAX_NODES - len(nodes) and 0 < gpus <= MAX_GPUS_PER_NODE):
            raise invalid
        devices = (Device(match["model"] or ""),) * gpus
        first = len(nodes) + 1
        nodes += (Node(f"node-{number}", devices) for number in range(first, first + count))
    return FleetSpec(nodes, {}, [])


def _parse_csv(file: TextFile) -> FleetSpec:
    table = Table(file, _COLUMNS, required=[["node"], ["gpus"]])
    fleet = FleetSpec([], {}, table.notes())
    line_by_name: dict[str, int] = {}
    lines_with_bad_memory = []
    for row in table.rows():
        try:
            gpu_memory = int(row.mib("gpu_memory"))
        except UserError:
            gpu_memory = 0
            lines_with_bad_memory.append(row.line)
        devices = _parse_devices(row, gpu_memory)
        cpu = round(row.number("cpus") * WHOLE) if row.has("cpus") else UNLIMITED
        memory = int(row.mib("memory")) if row.has("memory") else UNLIMITED
        labels = _topology_labels(row)
        count = row.number("count", default=1)
        if count % 1:
            row.fail("count", f"'{row.text('count')}' is not a whole number of nodes.")
        for name in row.read("node", partial(_expand_names, count=int(count))):
            if name in line_by_name:
                line = line_by_name[name]
                row.fail("node", f"'{name}' is also on line {line}. Give each its own name.")
            line_by_name[name] = row.line
            if len(line_by_name) > MAX_NODES:
                file.fail(f"there are more than {MAX_NODES:,} nodes. Is this the list of nodes?")
            fleet.nodes.append(Node(name, devices, cpu, memory, labels=labels))
            if owner := row.text("owner"):
                fleet.owners[name] = owner
    if not fleet.nodes:
        file.fail("there are no nodes under the header. Add a row for each.")
    if lines_with_bad_memory:
        fleet.notes.append(note_on_bad_memory(table, lines_with_bad_memory))
    if table.skipped.all():
        fleet.notes.append(f"{file.name}: left out: {table.skipped}.")
    return fleet


def _parse_devices(row: Row, gpu_memory: int) -> tuple[Device, ...]:
    gpus = row.number("gpus")
    if not gpus.is_integer() or gpus > MAX_GPUS_PER_NODE:
        problem = f"is not a whole number of cards up to {MAX_GPUS_PER_NODE:,}."
        row.fail("gpus", f"'{row.text('gpus')}' {problem}")
    if row.text("model") == ALL_MODELS:
        row.fail("model", f"'{ALL_MODELS}' is not a model. Name one, or leave it empty.")
    return (Device(row.text("model"), memory=gpu_memory),) * int(gpus)


def _expand_names(name: str, count: int) -> list[str]:
    """Return a row's nodes. It may stand for several, by a range in its name or by a count."""
    if "[" in name:
        return expand_hostlist(name)
    if len(name) > MAX_NODE_NAME_LENGTH:
        raise ValueError(f"{quoted(name)} is longer than {MAX_NODE_NAME_LENGTH} characters.")
    if count == 1:
        return [name]
    # One more than the limit is enough for the caller to refuse them.
    return [f"{name}-{number}" for number in range(1, min(count, MAX_NODES + 1) + 1)]


def _topology_labels(row: Row) -> Labels:
    labels = []
    for level in LEVELS:
        if name := row.text(level):
            # Racks with one name in two blocks are two racks.
            within = row.text("block") if level == "rack" else ""
            labels.append((level, repr((name, within))))
    return tuple(labels)
