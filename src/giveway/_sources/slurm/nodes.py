"""This module reads a fleet from a slurm.conf, or from sinfo or scontrol in any of their forms."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from giveway._model.doubts import GAIN_AND_SIZING, Doubt, DoubtKind, Figure
from giveway._model.resources import UNLIMITED, WHOLE, Device, Node
from giveway._protocol.units import MAX_GPUS_PER_NODE, MAX_NODES
from giveway._slurm import cells as slurm_cells
from giveway._slurm import nodes as live
from giveway._slurm.gres import gpu_counts, gpu_indexes, parse_gres
from giveway._slurm.hostlist import TOO_MANY_NODES, expand_hostlist
from giveway._slurm.tres import gpus_by_model, parse_amounts
from giveway._sources.files.documents import dig, list_at, read_documents
from giveway._sources.files.text_file import TextFile
from giveway._sources.records import FleetSpec
from giveway._sources.slurm.conf import SlurmConf
from giveway._sources.slurm.documents import is_slurm_document
from giveway._sources.slurm.node_states import NodeStates, states_in

SINFO_COMMAND = (
    "sinfo -a -N -O 'NodeList:0|,PartitionName:0|,StateComplete:0|,CPUsState:0|,Memory:0|,"
    "AllocMem:0|,Gres:0|,GresUsed:0|,Reason:0'"
)
# sinfo lists a node again for each of its partitions.
_MAX_MENTIONS = 10 * MAX_NODES
_HOW_TO_EXPORT = "Export them with: scontrol show nodes"
_NOT_INCLUDED = Doubt(
    DoubtKind.OTHER_FLEET,
    [*GAIN_AND_SIZING, Figure.COST],
    "A file that the slurm.conf includes was not found, so nodes may be missing. Supply it, or "
    "remove its line if it has no nodes.",
)
_NAME_COLUMNS = ("NODELIST", "HOSTNAMES")
# In another case than sinfo's own, a header has to be told from sacct's, and from the command.
_SINFO_HEADER = re.compile(
    r"(?m)\b(NODELIST|HOSTNAMES)\b"
    r"|(?i:^(?!.*\bsinfo\b)(?=.*\bgres\b(?![/:])).*\b(nodelist|hostnames)\b)"
)
_USE_KEYS = ("gres_used", "alloc_cpus", "alloc_memory")
_USE_PATHS = (("gres", "used"), ("cpus", "allocated"), ("memory", "allocated"))
_CONF_LINE = re.compile(r"(?im)^[ \t]*(NodeName|ClusterName|SlurmctldHost|GresTypes)[ \t]*=")
# scontrol prints keys that no slurm.conf has, and goes on in a new line without a backslash.
_SCONTROL = re.compile(r"(?m)^[^#\n]*(\b(CPUTot|CPUAlloc|CfgTRES)=|[^\\\s#]\r?\n[ \t]*Gres=)")


class _Use(NamedTuple):
    """This is what jobs hold of a node, in Slurm's own text. What is not listed is None."""

    gres: str | None = None
    cpus: str | None = None
    memory: str | None = None


class ListedNodes(NamedTuple):
    """These are nodes as they were at one moment."""

    nodes: list[live.Node]
    of_unknown_use: frozenset[str] = frozenset()
    """The names of those for which the list does not say what jobs hold."""
    notes: tuple[str, ...] = ()


class _NodeGroup(NamedTuple):
    """A group is one or more nodes that Slurm lists together. Its fields are Slurm's own text."""

    hostlist: str
    gres: str
    cpus: str
    memory: str
    state: str
    line: int | None = None
    file: TextFile | None = None
    """The file that the line is in, if that is one that a slurm.conf includes."""
    is_only_state: bool = False
    """Whether it only gives a state to nodes that are listed elsewhere, as DownNodes does."""
    partitions: str = ""
    reason: str = ""
    use: _Use = _Use()


def is_slurm_nodes(file: TextFile) -> bool:
    has_header = _SINFO_HEADER.search(file.head[:5000])
    return bool(has_header or _CONF_LINE.search(file.head)) or is_slurm_document(file)


def read_slurm_nodes(file: TextFile) -> FleetSpec:
    """Return the nodes that have GPUs."""
    nodes: dict[str, Node] = {}
    states = NodeStates()
    conf = SlurmConf()
    for group, names, each in _groups_with_gpus(file, conf):
        if each.devices:
            nodes |= {name: Node(name, each.devices, each.cpu, each.memory) for name in names}
        states.add(names, group.state)
    fleet = states.fleet_of(nodes.values())
    if not fleet.nodes:
        problem = "no node has a GPU among its generic resources."
        if nodes:
            problem = "every node with a GPU is in the state FUTURE."
        file.fail(" ".join([problem, *conf.notes[:1], _HOW_TO_EXPORT]))
    if conf.notes:
        return FleetSpec(fleet.nodes, {}, conf.notes + fleet.notes, (_NOT_INCLUDED, *fleet.doubts))
    return fleet


def read_listed_nodes(file: TextFile) -> ListedNodes:
    """Return the nodes that have GPUs, with their states, their partitions and their use."""
    mentions: list[live.Node] = []
    of_unknown_use: set[str] = set()
    later_states: dict[str, frozenset[str]] = {}
    conf = SlurmConf()
    for group, names, each in _groups_with_gpus(file, conf):
        if group.is_only_state:
            later_states |= dict.fromkeys(names, states_in(group.state))
            continue
        try:
            node = _with_use(group, each)
        except ValueError as error:
            file.fail(f"{error} {_HOW_TO_EXPORT}", group.line)
        mentions += (node._replace(name=name) for name in names)
        # For several nodes in one row, sinfo adds up some of what they hold and not the rest.
        if None in group.use or (len(names) > 1 and node.cpus_used):
            of_unknown_use.update(names)
    nodes = [
        node._replace(states=later_states.get(node.name, node.states))
        for node in live.merged(mentions)
    ]
    return ListedNodes(nodes, frozenset(of_unknown_use), tuple(conf.notes))


def _with_use(group: _NodeGroup, each: Node) -> live.Node:
    gres, cpus, memory = (text or "" for text in group.use)
    return live.Node(
        name="",
        partitions=tuple(filter(None, group.partitions.replace("*", "").split(","))),
        states=states_in(group.state),
        cpus=each.cpu // WHOLE,
        cpus_used=slurm_cells.number(cpus),
        memory=each.memory,
        memory_used=slurm_cells.number(memory),
        gpus=Counter(device.model for device in each.devices),
        gpus_used=gpu_counts(gres),
        used_indexes=gpu_indexes(gres),
        features=(),
        reason=slurm_cells.word(group.reason),
        reason_time=None,
    )


def _groups_with_gpus(
    file: TextFile, conf: SlurmConf
) -> Iterator[tuple[_NodeGroup, list[str], Node]]:
    """Yield each group with its names, and with a nameless node that has what each of them has."""
    with_gpus: set[str] = set()
    mentions = 0
    for group in _read_groups(file, conf):
        try:
            devices = _devices_in(group.gres)
            if not devices and not group.is_only_state:
                continue
            names = expand_hostlist(group.hostlist)
            cpu = _parse_capacity(group.cpus, scale=WHOLE)
            memory = _parse_capacity(group.memory, scale=1)
        except ValueError as error:
            (group.file or file).fail(f"{error} {_HOW_TO_EXPORT}", group.line)
        if devices:
            with_gpus.update(names)
        mentions += len(names)
        if len(with_gpus) > MAX_NODES:
            file.fail(f"{TOO_MANY_NODES} {_HOW_TO_EXPORT}", group.line)
        if mentions > _MAX_MENTIONS:
            problem = f"nodes are listed more than {_MAX_MENTIONS:,} times."
            file.fail(f"{problem} {_HOW_TO_EXPORT}", group.line)
        yield group, names, Node("", devices, cpu, memory)


@lru_cache(maxsize=256)
def _devices_in(gres: str) -> tuple[Device, ...]:
    """Return the GPUs among generic resources, as in `gpu:a100:4(S:0-1),tmp:7T`."""
    devices: list[Device] = []
    for entry in parse_gres(gres):
        if not entry.is_gpu:
            continue
        count = entry.number
        if count is None or (entry.type and entry.amount is None):
            raise ValueError(f"'{entry.text[:60]}' has no count of GPUs, and may be cut short.")
        if len(devices) + count > MAX_GPUS_PER_NODE:
            raise ValueError(f"'{gres[:60]}' is more than {MAX_GPUS_PER_NODE:,} GPUs.")
        devices += itertools.repeat(Device(entry.type), count)
    return tuple(devices)


def _parse_capacity(text: str, scale: int) -> int:
    """Return a node's CPUs or memory, or UNLIMITED if Slurm does not tell.

    "32+" is only the smallest of several nodes, and would keep jobs off the larger ones.
    """
    if not re.fullmatch(r"[0-9]{1,11}\+?|None|N/A|", text):
        raise ValueError(f"'{text[:40]}' is not a number as Slurm writes them.")
    return int(text) * scale if text.isdecimal() and int(text) > 1 else UNLIMITED


def _read_groups(file: TextFile, conf: SlurmConf) -> Iterator[_NodeGroup]:
    if is_slurm_document(file):
        return _read_json(file)
    if not _CONF_LINE.search(file.head):
        return _read_sinfo(file)
    return _read_scontrol(file) if _SCONTROL.search(file.head) else _read_conf(file, conf)


def _read_conf(file: TextFile, conf: SlurmConf) -> Iterator[_NodeGroup]:
    defaults: dict[str, str] = {}
    for line in conf.lines(file):
        if "name" in line.settings:
            problem = "this is a gres.conf, and not a list of nodes."
            line.file.fail(f"{problem} {_HOW_TO_EXPORT}", line.number)
        if hostlist := line.settings.get("downnodes"):
            state = line.settings.get("state", "DOWN")
            yield _NodeGroup(
                hostlist, "", "", "", state, line.number, line.file, is_only_state=True
            )
        if "nodename" not in line.settings:
            continue
        settings = defaults | line.settings
        if settings["nodename"].upper() == "DEFAULT":
            defaults = settings
            continue
        yield _NodeGroup(
            hostlist=settings["nodename"],
            gres=settings.get("gres", ""),
            cpus=settings.get("cpus") or settings.get("procs") or _count_threads(settings),
            memory=settings.get("realmemory", ""),
            state=settings.get("state", ""),
            line=line.number,
            file=line.file,
        )


def _count_threads(settings: dict[str, str]) -> str:
    """Return the CPUs that Slurm gives a node whose line does not state them."""
    sockets = "socketsperboard" if "socketsperboard" in settings else "sockets"
    keys = ("boards", sockets, "corespersocket", "threadspercore")
    factors = [settings.get(key, "1") for key in keys]
    if all(factor.isdecimal() and len(factor) < 10 for factor in factors):
        return str(math.prod(map(int, factors)))
    return " x ".join(factors)  # It is refused as not a number.


def _read_scontrol(file: TextFile) -> Iterator[_NodeGroup]:
    fields: dict[str, str] = {}
    first_line = 0
    # A node ends where the next begins, so an extra beginning ends the last.
    for number, line in enumerate(itertools.chain(file.lines(), ["NodeName="]), start=1):
        if line.lstrip().startswith("NodeName="):
            if fields:
                yield _NodeGroup(
                    hostlist=fields["NodeName"],
                    gres=fields.get("Gres", ""),
                    cpus=fields.get("CPUEfctv") or fields.get("CPUTot") or fields.get("CPUs", ""),
                    memory=fields.get("RealMemory", ""),
                    state=fields.get("State", ""),
                    line=first_line,
                    partitions=fields.get("Partitions", ""),
                    reason=fields.get("Reason", ""),
                    use=_Use(_gres_used(fields), fields.get("CPUAlloc"), fields.get("AllocMem")),
                )
            fields = {}
            first_line = number
        if first_line and not line.lstrip().startswith("#"):
            settings, has_reason, reason = line.partition(" Reason=")
            for setting in settings.split():
                key, _, value = setting.partition("=")
                fields.setdefault(key, value)
            if has_reason:
                fields.setdefault("Reason", reason.strip())


def _gres_used(fields: dict[str, str]) -> str | None:
    """scontrol shows this only with --details. AllocTRES tells too, if GPUs are accounted for."""
    if "GresUsed" in fields or "gres/gpu" not in fields.get("CfgTRES", ""):
        return fields.get("GresUsed")
    try:
        by_model = gpus_by_model(parse_amounts(fields["AllocTRES"]))
    except (KeyError, ValueError):
        return None
    untyped = by_model.pop("", 0) - sum(by_model.values())
    used = [f"gpu:{model}:{count:.0f}" for model, count in by_model.items()]
    return ",".join([*used, f"gpu:{max(0, untyped):.0f}"])


def _read_sinfo(file: TextFile) -> Iterator[_NodeGroup]:
    lines = enumerate((line.rstrip("\r\n") for line in file.lines()), start=1)
    header_line, header = next(
        ((number, line) for number, line in lines if _SINFO_HEADER.search(line)), (1, "")
    )
    # With none of these, the columns are split at white space.
    separator = next((mark for mark in "|;\t," if mark in header), None)
    columns = [column.strip().strip('"').upper() for column in header.split(separator)]
    name_column = next((column for column in _NAME_COLUMNS if column in columns), None)
    if "GRES" not in columns or not name_column:
        file.fail(f"sinfo did not list each node's GPUs. {_HOW_TO_EXPORT}", header_line)
    for number, line in lines:
        if not line.strip() or line == header:
            continue
        # A reason is free text, and so may hold the separator.
        most_splits = len(columns) - 1 if columns[-1] == "REASON" else -1
        cells = [cell.strip().strip('"') for cell in line.split(separator, most_splits)]
        if len(cells) != len(columns):
            file.fail(f"its cells are cut short or run together. {_HOW_TO_EXPORT}", number)
        row = dict(zip(columns, cells, strict=True))
        cpu_counts = row.get("CPUS(A/I/O/T)", "").split("/")
        is_one_node = not re.search(r"[\[,]", row[name_column])
        yield _NodeGroup(
            hostlist=row[name_column],
            gres=row["GRES"],
            cpus=row.get("CPUS", cpu_counts[-1] if is_one_node else ""),
            memory=row.get("MEMORY", ""),
            state=row.get("STATECOMPLETE") or row.get("STATE", ""),
            line=number,
            partitions=row.get("PARTITION", ""),
            reason=row.get("REASON", ""),
            use=_Use(row.get("GRES_USED"), cpu_counts[0] or None, row.get("ALLOCMEM")),
        )


def _read_json(file: TextFile) -> Iterator[_NodeGroup]:
    for _, document in read_documents(file, _HOW_TO_EXPORT):
        for node in list_at(document, "nodes"):
            yield _NodeGroup(
                hostlist=str(dig(node, "name")),
                gres=str(dig(node, "gres")),
                cpus=str(dig(node, "cpus")),
                memory=str(dig(node, "real_memory")),
                state=f"{dig(node, 'state')} {dig(node, 'state_flags')}",
                partitions=",".join(map(str, list_at(node, "partitions"))),
                reason=str(dig(node, "reason") or ""),
                use=_json_use(*(dig(node, key) for key in _USE_KEYS)),
            )
        for group in list_at(document, "sinfo"):
            yield _NodeGroup(
                hostlist=",".join(map(str, list_at(group, "nodes", "nodes"))),
                gres=str(dig(group, "gres", "total")),
                cpus=str(dig(group, "cpus", "maximum")),
                memory=str(dig(group, "memory", "maximum")),
                state=str(dig(group, "node", "state")),
                partitions=str(dig(group, "partition", "name") or ""),
                reason=str(dig(group, "reason", "description") or ""),
                use=_json_use(*(dig(group, *path) for path in _USE_PATHS)),
            )


def _json_use(*values: object) -> _Use:
    return _Use(*(None if value is None else str(value) for value in values))
