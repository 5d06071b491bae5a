"""This module takes a change of layout through the steps that do not touch a card."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from giveway._engine.base.job_info import Phase, job_ids
from giveway._engine.mig_plan import MigNode
from giveway._engine.repartition.leaving import jobs_on, never_leaves
from giveway._engine.repartition.offers import opened_cards
from giveway._engine.rules.grace import longest_time_to_clear
from giveway._engine.state import State
from giveway._model.mig_changes import MigChange, MigStep
from giveway._model.reasons import name_jobs
from giveway._policy.schema import CalendarEntry
from giveway._protocol.units import show_duration


def devices_to_clear(change: MigChange, node: MigNode) -> tuple[int, ...]:
    """Return the devices of one machine that a change removes, or has made."""
    devices: list[int] = []
    for each in change.cards:
        card = node.cards[each.number] if each.number < len(node.cards) else None
        if card and card.starts:
            pairs = zip(card.layout or (), card.devices, strict=True)
            devices += (number for cut, number in pairs if cut not in each.kept)
        elif card:
            devices += card.devices
    return tuple(devices)


def mig_drain(change: MigChange, devices: Iterable[int]) -> dict[str, CalendarEntry]:
    """Return the drain that gives these devices' jobs notice and keeps others off, by its name."""
    cards = tuple(devices)
    if not (change.drains and cards):
        return {}
    reason = f"a new MIG layout {change.purpose}"
    start = min(change.planned_at, change.step_at)  # A command's clock may be ahead of ours.
    entry = CalendarEntry(nodes=(change.node,), cards=cards, start=start, reason=reason)
    return {change.name: entry}


def advance(state: State, change: MigChange, node: MigNode | None, is_wanted: bool) -> MigChange:
    """Return a record after the step that is due, if one is."""
    date = state.now + state.calendar.date_ahead
    timeout = state.policy.mig.timeout
    if change.step is MigStep.PLANNED and date >= change.planned_at + timeout:
        return change.called_off(date, f"it was not begun within {show_duration(timeout)}")
    if change.step in (MigStep.PLANNED, MigStep.CLEARING):
        if node is None or node.name not in state.cluster.nodes:
            return change.called_off(date, "its cards are no longer there")
        if problem := _why_pointless(state, change, node, is_wanted):
            return change.called_off(date, problem)
        return _clear(state, change, node, date)
    if change.step in (MigStep.CUTTING, MigStep.REVERTING) and date >= change.step_at + timeout:
        return change.after_attempt(date, f"it was not done within {show_duration(timeout)}")
    return change


def _why_pointless(state: State, change: MigChange, node: MigNode, is_wanted: bool) -> str | None:
    is_complete = not node.changes_as_a_whole or len(change.cards) == len(node.cards)
    for each in change.cards:
        if not (is_complete and 0 <= each.number < len(node.cards)):
            return "it was planned for other cards than the node has"
        layout = node.cards[each.number].layout
        if (layout is None) != (each.before is None) or Counter(layout) != Counter(each.before):
            return f"GPU {node.index_of(each.number)} has changed since it was planned"
    if not change.for_job:
        return None
    opened = opened_cards(state.policy.mig, node)
    if any(each.number not in opened for each in change.cards if each.before != each.after):
        return "the policy no longer opens its cards"
    return None if is_wanted else "no job waits for it any longer"


def _clear(state: State, change: MigChange, node: MigNode, date: float) -> MigChange:
    info = state.cluster.nodes[node.name]
    everything = range(len(info.spec.devices))
    devices = everything if node.changes_as_a_whole else devices_to_clear(change, node)
    jobs = jobs_on(state, info, devices)
    if change.step is MigStep.PLANNED:
        # The drain would stop any job that it can, so one that came since the plan must be seen.
        allowed = change.victims
        staying = [
            job
            for job in jobs
            if job.phase is not Phase.STOPPING
            and (never_leaves(job) or (allowed is not None and job.id not in allowed))
        ]
        if staying:
            return change.called_off(date, f"it may not stop {name_jobs(job_ids(staying))}")
        return replace(change, step=MigStep.CLEARING, step_at=date)
    if not jobs:
        # Until the drain is in the calendar, a job could still be started on these devices.
        begun = (
            each.period for each in state.calendar.bookings if each.period.has_begun(state.now)
        )
        is_drained = not devices or any(period.name == change.name for period in begun)
        return replace(change, step=MigStep.CUTTING, step_at=date) if is_drained else change
    longest = longest_time_to_clear(state.policy.preemption) + state.policy.mig.timeout
    if date >= change.step_at + longest:
        late = name_jobs(job_ids(jobs))
        return change.called_off(date, f"{late} had not left after {show_duration(longest)}")
    return change
