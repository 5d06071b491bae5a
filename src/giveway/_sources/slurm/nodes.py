"""Nodes from sinfo or `scontrol show nodes`, as text or JSON."""

import itertools
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from giveway._model.resources import UNLIMITED, WHOLE, Device, Node
from giveway._protocol.quoting import quoted
from giveway._protocol.units import count_of
from giveway._sources.files.documents import dig, is_json, list_at, read_documents
from giveway._sources.files.text_file import TextFile
from giveway._sources.records import FleetSpec

MOST_NODES = 100_000
MOST_CARDS_ON_A_NODE = 1024
LONGEST_NAME = 253
# sinfo lists a node again for each of its partitions.
_MOST_LISTED = 10 * MOST_NODES
_TOO_MANY = f"there are more than {MOST_NODES:,} nodes."
_SPAN = re.compile("([0-9]{1,18})(?:-([0-9]{1,18}))?")
_HOW = "Export them with: scontrol show nodes"
_NAME_COLUMNS = ("NODELIST", "HOSTNAMES")
_GRES = re.compile(r"gpu(?::(?!no_consume)([^:]+?))??(?::no_consume)?(?::([0-9]{1,9}))?")


class _Listed(NamedTuple):
    names: str
    gres: str
    cpus: str
    memory: str
    state: str
    line: int | None = None


def is_slurm_text(file: TextFile) -> bool:
    return re.search(r"(?m)^NodeName=|\b(NODELIST|HOSTNAMES)\b", file.head[:5000]) is not None


def read_slurm_nodes(file: TextFile) -> FleetSpec:
    reader = _of_json if is_json(file) else _of_scontrol if "NodeName=" in file.head else _of_sinfo
    nodes: dict[str, Node] = {}
    down: set[str] = set()
    count = 0
    for listed in reader(file):
        try:
            cards = _cards(listed.gres) if "future" not in listed.state.lower() else ()
            if not cards:
                continue
            names = expand_hostlist(listed.names)
            cpu, memory = _size(listed.cpus, WHOLE), _size(listed.memory, 1)
            nodes |= {name: Node(name, cards, cpu, memory) for name in names}
            down.update(names if re.search("(?i)down|drain|fail", listed.state) else ())
            if len(nodes) > MOST_NODES:
                raise ValueError(_TOO_MANY)
            if (count := count + len(names)) > _MOST_LISTED:
                raise ValueError(f"nodes are listed more than {_MOST_LISTED:,} times.")
        except ValueError as error:
            file.fail(f"{error} {_HOW}", listed.line)
    if not nodes:
        file.fail(f"no node has a GPU among its generic resources. {_HOW}")
    notes = [f"{count_of(len(down), 'node')} down or drained now counted as in service."]
    return FleetSpec(list(nodes.values()), {}, notes * bool(down))


def expand_hostlist(names: str) -> list[str]:
    """Of a list such as `a[01-03,7],b`. They are counted before any is made."""
    found: list[str] = []
    for name in re.findall(r"(?:[^,[]+|\[[^]]*\]?)+", names):
        pieces = re.split(r"\[([0-9,-]+)\]", name)
        if "[" in "".join(pieces):
            raise ValueError(f"the list of nodes {quoted(name)} is cut short.")
        brackets = [list(map(_span, ranges.split(","))) for ranges in pieces[1::2]]
        widths = (max(max(width, len(str(s[-1]))) for s, width in spans) for spans in brackets)
        if sum(map(len, pieces[::2])) + sum(widths) > LONGEST_NAME:
            raise ValueError(f"{quoted(name)} is longer than {LONGEST_NAME} characters.")
        if len(found) + math.prod(sum(len(s) for s, _ in spans) for spans in brackets) > MOST_NODES:
            raise ValueError(_TOO_MANY)
        choices = [[piece] for piece in pieces]
        choices[1::2] = (
            [str(number).zfill(width) for span, width in spans for number in span]
            for spans in brackets
        )
        found += map("".join, itertools.product(*choices))
    return found


def _span(text: str) -> tuple[range, int]:
    """Its numbers, and the digits that each is filled to."""
    match = _SPAN.fullmatch(text)
    if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError(f"{quoted(text)} is not a range of nodes, as 01-08 is.")
    return span, len(match[1])


@lru_cache(maxsize=256)
def _cards(gres: str) -> tuple[Device, ...]:
    cards: list[Device] = []
    for each in re.sub(r"\([^)]*(\)|$)", "", gres).split(","):
        if each.partition(":")[0] != "gpu":
            continue
        match = _GRES.fullmatch(each)
        if not match or (match[1] and not match[2]):
            raise ValueError(f"'{each[:60]}' has no count of GPUs, and may be cut short.")
        if len(cards) + int(match[2] or 1) > MOST_CARDS_ON_A_NODE:
            raise ValueError(f"'{gres[:60]}' is more than {MOST_CARDS_ON_A_NODE:,} GPUs.")
        cards += [Device(match[1] or "")] * int(match[2] or 1)
    return tuple(cards)


def _size(text: str, scale: int) -> int:
    """With a + it is only the least of several nodes', and would keep jobs off the others."""
    if not re.fullmatch(r"[0-9]{1,11}\+?|None|N/A|", text):
        raise ValueError(f"'{text[:40]}' is not a number as Slurm writes them.")
    return int(text) * scale if text.isdecimal() and int(text) > 1 else UNLIMITED


def _of_scontrol(file: TextFile) -> Iterator[_Listed]:
    fields: dict[str, str] = {}
    began = 0
    for number, line in enumerate(itertools.chain(file.lines(), ["NodeName="]), start=1):
        if line.startswith("NodeName="):
            if fields:
                cpus = fields.get("CPUEfctv") or fields.get("CPUTot") or fields.get("CPUs", "")
                gres, memory, state = (fields.get(k, "") for k in ("Gres", "RealMemory", "State"))
                yield _Listed(fields["NodeName"], gres, cpus, memory, state, began)
            fields, began = {}, number
        if began and not line.lstrip().startswith("#"):
            for key, _, value in (word.partition("=") for word in line.split()):
                fields.setdefault(key, value)


def _of_sinfo(file: TextFile) -> Iterator[_Listed]:
    lines = enumerate((line.rstrip("\r\n") for line in file.lines()), start=1)
    at, header = next((n, line) for n, line in lines if any(c in line for c in _NAME_COLUMNS))
    mark = next((mark for mark in "|;\t," if mark in header), None)
    columns = [column.strip() for column in header.split(mark)]
    name_column = next((column for column in _NAME_COLUMNS if column in columns), None)
    if "GRES" not in columns or not name_column:
        file.fail(f"sinfo did not list each node's GPUs. {_HOW}", at)
    for number, line in lines:
        if not line.strip() or line == header:
            continue
        cells = [cell.strip() for cell in line.split(mark)]
        if len(cells) != len(columns):
            file.fail(f"its cells are cut short or run together. {_HOW}", number)
        row = dict(zip(columns, cells, strict=True))
        gres, cpus, memory, state = (row.get(k, "") for k in ("GRES", "CPUS", "MEMORY", "STATE"))
        yield _Listed(row[name_column], gres, cpus, memory, state, number)


def _of_json(file: TextFile) -> Iterator[_Listed]:
    for _, document in read_documents(file, _HOW):
        for node in list_at(document, "nodes"):
            state = f"{dig(node, 'state')} {dig(node, 'state_flags')}"
            name, *rest = (str(dig(node, k)) for k in ("name", "gres", "cpus", "real_memory"))
            yield _Listed(name, rest[0], rest[1], rest[2], state)
        for group in list_at(document, "sinfo"):
            cpus, memory = (str(dig(group, key, "maximum")) for key in ("cpus", "memory"))
            names = ",".join(map(str, list_at(group, "nodes", "nodes")))
            gres, state = str(dig(group, "gres", "total")), str(dig(group, "node", "state"))
            yield _Listed(names, gres, cpus, memory, state)
