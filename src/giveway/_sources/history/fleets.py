"""A fleet, from a few words or from a file of any format that lists nodes."""

import os
import re
from functools import partial

from giveway._model.constraints import Labels
from giveway._model.resources import ALL_MODELS, LEVELS, UNLIMITED, WHOLE, Device, Node
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._sources.files.documents import has_key, is_json
from giveway._sources.files.table import Column, Row, Table
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.csv_jobs import CPUS, GPUS, MEMORY
from giveway._sources.history.saved_pods import SavedCluster
from giveway._sources.records import FleetSpec
from giveway._sources.slurm.nodes import (
    LONGEST_NAME,
    MOST_CARDS_ON_A_NODE,
    MOST_NODES,
    expand_hostlist,
    is_slurm_text,
    read_slurm_nodes,
)

_MOST_GPUS = 1_000_000
_GROUP = re.compile(r"\s*([0-9]{1,9}) ?[x\u00d7*] ?([0-9]{1,9})(?:[: ]\s*([^,+*]+?))?\s*", re.I)
_COLUMNS = {
    "node": Column("node node_name host host_name name machine server node_id sn"),
    "gpus": Column(f"{GPUS} gpus_per_node gpu cards", is_amount=True),
    "model": Column("model gpu_model gpu_type accelerator"),
    "cpus": CPUS,
    "memory": MEMORY,
    "count": Column("count nodes quantity node_count", is_amount=True),
    "owner": Column("owner team"),
    **{level: Column(level) for level in LEVELS},
}


def read_fleet(name: str) -> FleetSpec:
    return within_limits(_read(name), name)


def within_limits(fleet: FleetSpec, source: str) -> FleetSpec:
    if len(fleet.nodes) > MOST_NODES or fleet.gpus > _MOST_GPUS:
        raise UserError(
            f"{source}: the fleet has more than {MOST_NODES:,} nodes or {_MOST_GPUS:,} GPUs. "
            "Replay a part of it."
        )
    return fleet


def _read(name: str) -> FleetSpec:
    if re.match(r"\s*[0-9]+ ?([xX\u00d7*]|$)", name) and not os.path.exists(name):
        return _of_words(name)
    with TextFile(name) as file:
        if has_key(file, ["apiVersion"]):
            fleet = SavedCluster(file).fleet()
            return fleet or file.fail("no node in it has a GPU. Save: kubectl get nodes -o json")
        return read_slurm_nodes(file) if is_json(file) or is_slurm_text(file) else _of_csv(file)


def _of_words(text: str) -> FleetSpec:
    nodes: list[Node] = []
    for match in map(_GROUP.fullmatch, re.split("[,+]", text)):
        count, cards = (int(match[1]), int(match[2])) if match else (0, 0)
        if not (
            match and 0 < count <= MOST_NODES - len(nodes) and 0 < cards <= MOST_CARDS_ON_A_NODE
        ):
            raise UserError(
                f"--nodes {one_line(text)} is neither a file nor a fleet of up to "
                f"{MOST_NODES:,} nodes. Write 16x8 for 16 nodes of 8 GPUs, or 4x8:H100,12x4:A100."
            )
        own, first = (Device(match[3] or ""),) * cards, len(nodes) + 1
        nodes += (Node(f"node-{number}", own) for number in range(first, first + count))
    return FleetSpec(nodes, {}, [])


def _of_csv(file: TextFile) -> FleetSpec:
    table = Table(file, _COLUMNS, [["node"], ["gpus"]])
    fleet = FleetSpec([], {}, table.unused_note())
    lines: dict[str, int] = {}
    for row in table.rows():
        cards = row.number("gpus")
        if not cards.is_integer() or cards > MOST_CARDS_ON_A_NODE:
            row.fail("gpus", f"'{row.text('gpus')}' is not a whole number of cards up to 1,024.")
        if row.text("model") == ALL_MODELS:
            row.fail("model", f"'{ALL_MODELS}' is not a model. Name one, or leave it empty.")
        cpu = round(row.number("cpus") * WHOLE) if row.has("cpus") else UNLIMITED
        memory = int(row.mib("memory")) if row.has("memory") else UNLIMITED
        own, place = (Device(row.text("model")),) * int(cards), _place_of(row)
        for name in row.read("node", partial(_names, count=int(row.number("count", 1)))):
            if name in lines:
                row.fail("node", f"'{name}' is also on line {lines[name]}. Give each its own name.")
            lines[name] = row.line
            if len(lines) > MOST_NODES:
                file.fail(f"there are more than {MOST_NODES:,} nodes. Is this the list of nodes?")
            fleet.nodes.append(Node(name, own, cpu, memory, labels=place))
            fleet.owners.update({name: row.text("owner")} if row.text("owner") else {})
    if not fleet.nodes:
        file.fail("there are no nodes under the header. Add a row for each.")
    if table.left_out.all():
        fleet.notes.append(f"{file.name}: left out: {table.left_out}.")
    return fleet


def _names(text: str, count: int) -> list[str]:
    """A row may stand for several, by a range in its name or by a count."""
    if "[" in text:
        return expand_hostlist(text)
    if len(text) > LONGEST_NAME:
        raise ValueError(f"{quoted(text)} is longer than {LONGEST_NAME} characters.")
    numbers = range(1, min(count, MOST_NODES + 1) + 1)
    return [text] if count == 1 else [f"{text}-{number}" for number in numbers]


def _place_of(row: Row) -> Labels:
    """Racks of one name in two blocks are two racks."""
    return tuple(
        (level, repr((row.text(level), row.text("block") if level == "rack" else "")))
        for level in LEVELS
        if row.text(level)
    )
