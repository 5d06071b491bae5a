"""This module checks and takes up `giveway mig-plan --apply`, and reports for the planner."""

from giveway._drivers.local.api import requests
from giveway._drivers.local.api.refusals import raise_if_not_stored
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.machine import NODE
from giveway._drivers.local.host.users import User
from giveway._drivers.local.mig.cards import lack_of_rights
from giveway._engine import MigNode, MigState
from giveway._model.mig_changes import CardChange, MigChange, MigStep
from giveway._protocol.errors import NOT_ALLOWED, TRY_AGAIN, UserError
from giveway._service.mig_needs import waiting_needs

_MOST_SLICES = 8


def mig_state(driver: LocalDriver) -> MigState:
    """Describe the GPUs' partitions and the waiting jobs, for `giveway mig-plan`."""
    node = driver.repartitioner.node()
    takes_mig = any(gpu.family for gpu in driver.machine.gpus)
    return MigState((node,) if takes_mig else (), waiting_needs(driver.loop.engine))


def apply(driver: LocalDriver, caller: User, request: requests.ChangeMig) -> None:
    """Refuse a change that cannot work before any job gets notice, or else begin it."""
    caller.must_manage_gpus(driver.loop.engine.policy, "change a MIG layout")
    repartitioner = driver.repartitioner
    if cause := lack_of_rights(driver.machine):
        raise UserError(f"no MIG layout can be changed: {cause}.", NOT_ALLOWED)
    if last := repartitioner.change:
        raise UserError(f"{last.describe()}. There is one change at a time.", TRY_AGAIN)
    if driver.store_problem:
        raise UserError(f"no MIG layout can be changed: {driver.store_problem}", TRY_AGAIN)

    asked = request.change
    _check_cards(asked.cards, repartitioner.node())
    change = MigChange(
        node=NODE,
        cards=asked.cards,
        planned_at=asked.planned_at,
        step_at=repartitioner.date,
        by=caller.name,
        victims=asked.victims,
    )
    if change.victims == () and (misled := repartitioner.jobs_misled_by(change)):
        raise UserError(
            f"job {misled[0]} knows its GPUs by number, and turning MIG on changes those numbers, "
            "so a process that it starts later could get others. Wait until it ends, or add --busy."
        )
    repartitioner.begin(change)
    raise_if_not_stored(driver, "the change has begun")


def _check_cards(changes: tuple[CardChange, ...], node: MigNode) -> None:
    numbers = {change.number for change in changes}
    if not changes or len(numbers) < len(changes):
        raise UserError("a change of MIG layout must name some GPUs, each of them once.")
    for change in changes:
        if not (0 <= change.number < len(node.cards) and node.cards[change.number].family):
            raise UserError(f"the server has no GPU {change.number} that takes MIG.")
        if any(len(layout or ()) > _MOST_SLICES for layout in (change.before, change.after)):
            raise UserError(f"a GPU has {_MOST_SLICES} slices at most.")


def call_off(driver: LocalDriver, caller: User, change: MigChange) -> None:
    """End the present change, as undoing its drain does. Its GPUs open as they are."""
    repartitioner = driver.repartitioner
    if change.step in (MigStep.CUTTING, MigStep.REVERTING):
        raise UserError(f"{change.describe()}. Try again once that is over.", TRY_AGAIN)
    repartitioner.keep(change.called_off(repartitioner.date, f"{caller.name} undid its drain"))
