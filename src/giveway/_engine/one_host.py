"""The cheapest victims that make room on one host."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from giveway._engine.entry import JobInfo
from giveway._engine.host import NodeInfo
from giveway._engine.room import Resources, adjusted
from giveway._model.resources import WHOLE

Suffices = Callable[[Resources, Iterable[JobInfo]], bool]
"""Whether the claimant fits a room, from which these jobs are gone."""
MayGo = Callable[[JobInfo, Sequence[JobInfo]], bool]
"""Whether a job may be a victim beside these others."""


@dataclass(order=True, slots=True)
class Option:
    """The lesser option is the better. One whose victims are None is only a bound."""

    cost: int
    left_over: int
    newest: int
    serial: int
    host: NodeInfo = field(compare=False)
    victims: Sequence[JobInfo] | None = field(compare=False)


Bound = tuple[int, int, int, int, NodeInfo]
"""No option on a host is less in its first four fields."""


def at_best(host: NodeInfo, gpus: int, short: int, costs: dict[JobInfo, int]) -> Bound | None:
    """A quick bound, as if only GPUs mattered and a job could go in part."""
    if len(costs) == 1:
        [(entry, cost)] = costs.items()
        enough = _gpus_on(host, entry) >= short
        return (cost, gpus, -entry.age[1], host.serial, host) if enough else None
    rates, cost, newest, there = [], 0, 0, 0
    for entry, its_cost in costs.items():
        if size := entry.gpus if len(entry.placement) == 1 else _gpus_on(host, entry):
            rates.append((its_cost * WHOLE // size, size))
            there += size
        if entry.age[1] > newest:
            newest = entry.age[1]
    if there < short:
        return None
    rates.sort()
    for rate, size in rates:
        if short <= 0:
            break
        cost, short = cost + rate * (size if size < short else short) // WHOLE, short - size
    return max(cost, min(costs.values())), gpus, -newest, host.serial, host


def cheapest(
    host: NodeInfo, room: Resources, costs: dict[JobInfo, int], suffices: Suffices, may_go: MayGo
) -> Option | None:
    if not suffices(without(host, room, costs), costs):
        return None

    def greedy(key: Callable[[JobInfo], int]) -> Option | None:
        left, victims = room, list[JobInfo]()
        for entry in sorted(costs, key=lambda entry: (key(entry), -entry.age[1])):
            if may_go(entry, victims):
                victims.append(entry)
                left = without(host, left, [entry])
                if suffices(left, victims):
                    break
        else:
            return None
        for entry in sorted(victims[:-1], key=costs.__getitem__, reverse=True):
            with_it = without(host, left, [entry], -1)
            if suffices(with_it, [victim for victim in victims if victim is not entry]):
                victims.remove(entry)
                left = with_it
        cost, oldest = sum(map(costs.__getitem__, victims)), min(v.age[1] for v in victims)
        return Option(cost, sum(left.devices), -oldest, host.serial, host, victims)

    options = [greedy(lambda entry: costs[entry] * WHOLE // max(_gpus_on(host, entry), 1))]
    if len(costs) > 1 and (options[0] is None or len({entry.gpus for entry in costs}) > 1):
        options.append(greedy(costs.__getitem__))
    return min(filter(None, options), default=None)


def _gpus_on(host: NodeInfo, entry: JobInfo) -> int:
    if len(entry.placement) == 1:
        return entry.gpus
    return sum([spot.task.gpus for spot in host.tenants[entry]])


def without(
    host: NodeInfo, room: Resources, entries: Iterable[JobInfo], sign: int = 1
) -> Resources:
    for entry in entries:
        for spot in host.tenants[entry]:
            room = adjusted(room, spot, sign)
    return room
