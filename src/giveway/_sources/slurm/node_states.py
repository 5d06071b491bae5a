"""This module decides what the states of Slurm's nodes mean, however it writes them."""

import re
from collections.abc import Collection

from giveway._model.doubts import GAIN_AND_SIZING, Doubt, DoubtKind, Figure
from giveway._model.resources import Node
from giveway._protocol.units import count_of
from giveway._sources.records import FleetSpec

# sinfo shortens the states, and marks with a sign a node that is powered on demand.
_FUTURE = re.compile("(?i)future|futr")
_ON_DEMAND = re.compile("(?i)cloud|[~#%!]$")
_DOWN = re.compile("(?i)(?<!_)down|drain|drng|fail")
"""POWERED_DOWN is not among these, since such a node starts when a job needs it."""
_MANY_DOWN = 0.05
"""The nodes that are down matter if they have this fraction of the GPUs."""
_LONG_NAMES = {
    **dict.fromkeys(["drained", "draining", "drng"], "drain"),
    **dict.fromkeys(["failing", "failg"], "fail"),
    **dict.fromkeys(["inval", "invalid"], "invalid_reg"),
    "futr": "future",
    "maintenance": "maint",
    "resv": "reserved",
    "comp": "completing",
    "*": "not_responding",
    "~": "powered_down",
    "$": "maint",
}


def states_in(state: str) -> frozenset[str]:
    """Return the states in `drng*` or `MIXED+DRAIN`, as sinfo's StateComplete names them."""
    words = re.findall("[a-z_]+|[*~$]", state.lower())
    # In a slurm.conf, UNKNOWN only means that the node is to say what state it is in.
    return frozenset(_LONG_NAMES.get(word, word) for word in words) - {"none", "unknown"}


class NodeStates:
    """This keeps the names of the nodes that are not simply in service."""

    def __init__(self) -> None:
        self._names: dict[re.Pattern[str], set[str]] = {
            pattern: set() for pattern in (_FUTURE, _ON_DEMAND, _DOWN)
        }

    def add(self, names: Collection[str], state: str) -> None:
        for pattern, in_state in self._names.items():
            if pattern.search(state):
                in_state.update(names)

    def fleet_of(self, listed: Collection[Node]) -> FleetSpec:
        """Return the nodes that exist, with what their states leave in doubt."""
        nodes = [node for node in listed if node.name not in self._names[_FUTURE]]
        fleet = FleetSpec(nodes, {}, [])
        if future := len(listed) - len(nodes):
            fleet.notes.append(f"left out {count_of(future, 'node')} that Slurm lists as future.")

        doubts = []
        if on_demand := [node for node in nodes if node.name in self._names[_ON_DEMAND]]:
            text = (
                f"Slurm lists {count_of(len(on_demand), 'node')}, such as {on_demand[0].name}, as "
                "in a cloud or powered on demand. The replays have them throughout, so gains, "
                "costs and savings would be too high. Give --nodes the fleet that you pay for."
            )
            doubts.append(Doubt(DoubtKind.OTHER_FLEET, [*GAIN_AND_SIZING, Figure.COST], text))
        if down := [node for node in nodes if node.name in self._names[_DOWN]]:
            count = count_of(len(down), "node")
            fleet.notes.append(f"the replay uses {count} that Slurm lists as down or drained.")
            gpus = sum(len(node.devices) for node in down)
            if gpus > fleet.gpus * _MANY_DOWN:
                text = (
                    f"Nodes with {gpus:,} of the {fleet.gpus:,} GPUs are down or drained, and the "
                    "replays use them. So gains and savings may be too high. Give --nodes those "
                    "that were in service, with no states."
                )
                doubts.append(Doubt(DoubtKind.OTHER_FLEET, GAIN_AND_SIZING, text))
        return fleet._replace(doubts=tuple(doubts))
