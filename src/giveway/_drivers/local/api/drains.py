"""This module checks and applies `giveway drain`, and reports the calendar with its drains."""

import logging
import time

import msgspec
from msgspec.structs import replace

from giveway._drivers.local.api import mig_layouts, requests
from giveway._drivers.local.api.refusals import raise_if_not_stored
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.machine import NODE
from giveway._drivers.local.host.users import User
from giveway._drivers.local.state.drains import DatedDrain
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._protocol.status import BookingStatus, DrainResult
from giveway._service.reports import in_gpus

log = logging.getLogger(__name__)

MOST_DRAINS = 100


def apply(driver: LocalDriver, caller: User, request: requests.Drain) -> DrainResult:
    caller.must_manage_gpus(driver.loop.engine.policy, "drain a GPU")
    devices = _devices_of(driver, request)
    change = driver.repartitioner.change
    if request.drained:
        result = _add(driver, request, devices)
    elif change and request.name == change.name:
        undone = [booking for booking in calendar_of(driver) if booking["name"] == request.name]
        mig_layouts.call_off(driver, caller, change)
        result = {"drains": undone, "calendar": calendar_of(driver)}
    else:
        result = _undo(driver, request, devices)
    log.info("%s asked for %s", caller.name, one_line(str(msgspec.to_builtins(request))))
    raise_if_not_stored(driver, f"the GPUs are {'drained' if request.drained else 'open'}")
    return result


def calendar_of(driver: LocalDriver) -> list[BookingStatus]:
    """Return the engine's calendar, and the dated drains that the engine has no booking for."""
    calendar = driver.loop.calendar()
    booked = {booking["name"] for booking in calendar}
    others = (drain for drain in driver.drains.dated if drain.name not in booked)
    calendar += (_report(driver, drain) for drain in others)
    return sorted(calendar, key=lambda booking: booking["starts_at"])


def _devices_of(driver: LocalDriver, request: requests.Drain) -> tuple[str, ...]:
    machine = driver.machine
    if request.everything:
        return tuple(gpu.device for gpu in machine.served_gpus)
    for number in request.gpus:
        if not (0 <= number < len(machine.slots) and machine.slots[number].is_served):
            raise UserError(f"there is no GPU {number}. 'giveway status' lists their numbers.")
    return tuple(dict.fromkeys(machine.slots[number].device for number in request.gpus))


def _add(driver: LocalDriver, request: requests.Drain, devices: tuple[str, ...]) -> DrainResult:
    drains = driver.drains
    if request.start is None and not (request.duration or request.reason):
        driver.set_drains(replace(drains, devices=tuple(dict.fromkeys(drains.devices + devices))))
        return {"drains": [], "calendar": calendar_of(driver)}

    if len(drains.dated) >= MOST_DRAINS:
        raise UserError(
            f"there are {MOST_DRAINS} drains in the calendar, which is the limit. Undo some, or "
            "put maintenance that recurs in the policy's reservations."
        )
    number = drains.last_number + 1
    stops_jobs = request.start is not None
    drain = DatedDrain(
        name=f"drain {number}",
        devices=None if request.everything and stops_jobs else devices,
        start=_start_of(driver, request),
        duration=request.duration,
        reason=request.reason,
        stops_jobs=stops_jobs,
        lead_time=request.lead_time,
    )
    if drain.end <= time.time():
        raise UserError("that drain would be over already. Check --at and --for.")
    driver.set_drains(replace(drains, dated=(*drains.dated, drain), last_number=number))
    displaced = driver.drains.displaced(driver.loop.engine.policy, driver.machine, drain.start)
    calendar = calendar_of(driver)
    return {
        "drains": [booking for booking in calendar if booking["name"] == drain.name],
        "calendar": calendar,
        "displaced": [each for causes, each in displaced if drain.name in causes],
    }


def _start_of(driver: LocalDriver, request: requests.Drain) -> float:
    """A drain that is to begin now must have begun for the engine, whose date may lag a little."""
    if request.start is not None and request.start > time.time():
        return request.start
    date = driver.clock.now() + driver.loop.date_ahead
    return min(date, request.start or time.time())


def _undo(driver: LocalDriver, request: requests.Drain, devices: tuple[str, ...]) -> DrainResult:
    before = driver.drains
    if request.name is not None:
        others = tuple(drain for drain in before.dated if drain.name != request.name)
        if others == before.dated:
            raise UserError(
                f"there is no drain named {quoted(request.name)}. 'giveway status' lists them."
            )
        after = replace(before, dated=others)
    elif request.everything:
        after = replace(before, devices=(), dated=())
    else:
        after = before.without_devices(devices)
        if after == before:
            _refuse_if_in_maintenance(driver, request.gpus)
    changed = {drain.name for drain in before.dated if drain not in after.dated}
    undone = [booking for booking in calendar_of(driver) if booking["name"] in changed]
    driver.set_drains(after)
    return {"drains": undone, "calendar": calendar_of(driver)}


def _refuse_if_in_maintenance(driver: LocalDriver, cards: list[int]) -> None:
    """No drain names these cards, so whoever would undo one means the maintenance that has them."""
    for booking in driver.loop.calendar():
        if booking["team"] or {*cards}.isdisjoint(booking["devices"].get(NODE, ())):
            continue
        name = booking["name"]
        if name in driver.repartitioner.drains():
            raise UserError(
                "nothing was undone, since that GPU is drained for a new MIG layout. To call "
                f"that off: giveway drain --undo '{name}'"
            )
        if booking["in_policy"]:
            raise UserError(
                f"nothing was undone, since maintenance '{name}' is in the policy. Change it there."
            )
        raise UserError(
            f"nothing was undone, since '{name}' takes the whole machine. Undo all of it with "
            f"\"giveway drain --undo '{name}'\", and then drain the GPUs that are to stay closed."
        )


def _report(driver: LocalDriver, drain: DatedDrain) -> BookingStatus:
    cards = drain.cards_on(driver.machine)
    return {
        "name": drain.name,
        "kind": "maintenance" if drain.stops_jobs else "drained",
        "team": None,
        "reason": drain.reason,
        "starts_at": drain.start,
        "ends_at": drain.end if drain.duration else None,
        "has_begun": drain.start <= time.time(),
        "repeat": None,
        "lead_time": drain.lead_time,
        "in_policy": False,
        "devices": {NODE: list(cards)},
        "gpus": in_gpus(sum(driver.machine.slots[number].capacity.size for number in cards)),
        "missing": 0,
        "unused": 0,
        "lent": 0,
        "in_the_way": [],
        "leaving": [],
        "losing_work": [],
    }
