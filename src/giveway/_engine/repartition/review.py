"""This module holds the review of MIG layouts, which a driver asks for every second or so."""

from collections.abc import Mapping, Sequence

from giveway._engine.base.mig_view import JobKind, kind_of
from giveway._engine.mig_plan import MigNode
from giveway._engine.repartition.demand import Demand, Restrict, Want, demands, unrestricted
from giveway._engine.repartition.offers import opened_cards
from giveway._engine.repartition.proposal import Proposal
from giveway._engine.repartition.steps import advance
from giveway._engine.state import State
from giveway._model import reasons
from giveway._model.job import Job
from giveway._model.mig_changes import OUTCOMES, MigChange, MigStep
from giveway._model.progress import JobProgress
from giveway._model.resources import ALL_MODELS

_LACKS_SUCH_DEVICES = (reasons.NoSuchDevice, reasons.TooLarge, reasons.FitsNoNode)


def review(
    state: State, nodes: Sequence[MigNode], stored: Mapping[str, MigChange], restrict: Restrict
) -> list[MigChange]:
    """Advance the changes under way, plan a new one, and return the records that differ."""
    by_name = {node.name: node for node in nodes}
    waiting = list(demands(state, restrict))
    changes = dict(stored)
    told: dict[JobKind, reasons.Reason] = {}
    for name, change in stored.items():
        if change.has_ended:
            continue
        node = by_name.get(name)
        served = [each for each in waiting if _is_served(each, change, node)]
        change = changes[name] = advance(state, change, node, is_wanted=bool(served))
        if change.step in (MigStep.PLANNED, MigStep.CLEARING, MigStep.CUTTING):
            reason = reasons.AwaitingLayout(name, change.layout_text, change.step)
            told.update((kind_of(each.job), reason) for each in served)

    # Until the driver has taken up a step, the calendar and the jobs do not show what it did.
    if state.policy.mig.automatic and changes == stored:
        proposal = Proposal(state, nodes, changes, waiting)
        if new := proposal.make([each for each in waiting if kind_of(each.job) not in told]):
            changes[new.node] = new
            asker = kind_of(state.jobs[new.for_job])
            told[asker] = reasons.AwaitingLayout(new.node, new.layout_text, new.step)
        for demand, refusal in proposal.refusals.items():
            own_reason = demand.job_class.refusal.reason
            if isinstance(own_reason, (*_LACKS_SUCH_DEVICES, reasons.NoSliceFree)):
                told.setdefault(kind_of(demand.job), refusal)

    _note(state, nodes, stored, told, waiting)
    return [change for name, change in changes.items() if change != stored.get(name)]


def _is_served(demand: Demand, change: MigChange, node: MigNode | None) -> bool:
    """A job that is `Booked` may be so by the change's own drain."""
    if demand.is_held_by_policy and not isinstance(demand.job_class.refusal.reason, reasons.Booked):
        return False
    if demand.job.id == change.for_job:
        return True
    return node is not None and demand.want.gains_from(change, node)


def _note(
    state: State,
    nodes: Sequence[MigNode],
    stored: Mapping[str, MigChange],
    told: dict[JobKind, reasons.Reason],
    waiting: Sequence[Demand],
) -> None:
    view = state.mig
    for name, change in stored.items():
        before = view.changes.get(name)
        if before and change.step in OUTCOMES and change != before:
            view.outcomes[change.step] += 1
    for demand in waiting:
        if told.get(kind_of(demand.job)) != view.reasons.get(kind_of(demand.job)):
            state.unannounced[demand.job] = None
    view.nodes = nodes
    view.changes = dict(stored)
    view.reasons = told


def could_be_cut_for(state: State, job: Job, reason: reasons.Reason) -> bool:
    """Say whether a job that fits nowhere would fit, if the opened cards had other layouts."""
    want = Want.of(job.request, unrestricted)
    if want is None or not isinstance(reason, _LACKS_SUCH_DEVICES):
        return False
    info = state.new_job(job, JobProgress())
    tasks = 0
    for node in state.mig.nodes:
        known = state.cluster.nodes.get(node.name)
        if known is None or known.capacity.insufficient(want.task):
            continue
        opened = opened_cards(state.policy.mig, node)
        devices = 0
        for number, card in enumerate(node.cards):
            if target := want.target_on(card, node):
                gpus = target.size * want.task.devices * want.tasks
                charge = info.charge({ALL_MODELS: gpus, target.model: gpus})
                if not any(limit.too_small_for(charge) for limit in info.limits):
                    devices += target.room_on(card) if number in opened else target.count_on(card)
        tasks += devices // want.task.devices if opened else 0
    return tasks >= want.tasks
