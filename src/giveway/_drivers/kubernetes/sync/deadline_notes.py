"""This module keeps a promotion, and each warning about a deadline, from happening twice.

To the engine, a replacement pod is a new job, and so is every pod after a change of leader.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._kube.stored.deadline_note import DeadlineNote
from giveway._kube.translate.attributes import JobAttributes
from giveway._kube.translate.keys import PREFIX
from giveway._model.calendar import DeadlineState
from giveway._model.decisions import FlagDeadline, Promote
from giveway._model.reasons import DeadlineMissed

_BEST_TO_WORST = list(DeadlineState)


def note_of(
    pods: Sequence[PodInfo], deadline: float, inherited: DeadlineNote | None = None
) -> DeadlineNote:
    """Return all that a job's pods, and those that they replace, have noted of this deadline."""
    found = (inherited, *(info.deadline_note for info in pods))
    notes = [note for note in found if note and note.deadline == deadline]
    promotion = next((note for note in notes if note.promoted_to), DeadlineNote(deadline))
    flags = (note.flagged for note in (promotion, *notes))
    return replace(promotion, flagged=max(flags, key=_BEST_TO_WORST.index))


def note_after(decision: Promote | FlagDeadline, note: DeadlineNote, tier: str) -> DeadlineNote:
    """Add a decision to the note of a job that has been in this tier."""
    if isinstance(decision, Promote):
        return replace(note, promoted_from=tier, promoted_to=decision.reason.tier)
    is_missed = isinstance(decision.reason, DeadlineMissed)
    flag = DeadlineState.MISSED if is_missed else DeadlineState.AT_RISK
    return replace(note, flagged=max(note.flagged, flag, key=_BEST_TO_WORST.index))


def take_up_note(
    pods: Sequence[PodInfo], attributes: JobAttributes, inherited: DeadlineNote | None
) -> JobAttributes:
    """Give a waiting job's pods one note, and return its attributes with any promotion applied."""
    if attributes.deadline is None:
        return attributes
    note = note_of(pods, attributes.deadline, inherited)
    if note != DeadlineNote(attributes.deadline):
        for info in pods:
            info.deadline_note = note
    if attributes.escalate_to and note.promoted_to == attributes.escalate_to:
        return attributes.promoted_to(attributes.escalate_to)
    return attributes


def pods_with_changed_deadline(group: Iterable[PodInfo]) -> list[PodInfo]:
    """Return a group's bound pods that state another deadline or escalation than is in force."""
    bound = [info for info in group if info.record and info.is_live and not info.changes]
    in_force = [info.bound_record.attributes for info in bound]
    deadlines = {each.deadline for each in in_force}
    # After a promotion, the tier to escalate to is the job's own.
    tiers = {tier for each in in_force for tier in (each.escalate_to, each.tier)}

    def has_changed(info: PodInfo) -> bool:
        stated = info.attributes
        if stated is None:
            return str(info.not_schedulable).startswith((f"{PREFIX}deadline", f"{PREFIX}escalate"))
        # A gang's pod that states nothing goes by what another states.
        may_be_silent = info.gang is not None
        if stated.deadline is None:
            return not may_be_silent and None not in deadlines
        if stated.escalate_to is None:
            is_dropped = not may_be_silent and info.bound_record.attributes.escalate_to is not None
            return is_dropped or stated.deadline not in deadlines
        return stated.deadline not in deadlines or stated.escalate_to not in tiers

    return list(filter(has_changed, bound))
