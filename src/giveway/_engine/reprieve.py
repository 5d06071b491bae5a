"""Withdrawing a notice whose cause has gone."""

from giveway._engine import stopping
from giveway._engine.company import Company
from giveway._engine.entry import JobInfo, Phase
from giveway._engine.state import State
from giveway._model.decisions import CancelEviction
from giveway._model.reasons import Preempted


def reprieve(state: State, entry: JobInfo) -> bool:
    """Unless the job is acting on its notice already, or its place is promised to another."""
    acting = entry.stop_sent or entry.job.checkpointing.on_notice or entry.job.max_devices
    if acting or not _place_is_free(state, entry):
        return False
    entry.protected = False  # Its share of the cap may have gone to another job.
    entry.stop_reason = None
    state.move(entry, Phase.RUNNING)
    stopping.watch_time_limit(state, entry)
    state.teams.refresh_standings(state.now)
    state.decisions.append(CancelEviction(entry.job.id, state.admitted(entry)))
    return True


def reprieve_unneeded(state: State, *, claimants_have_tried: bool) -> bool:
    """A claimant that has lost its claim may claim the same place again, so it tries first."""
    spared = False
    for entry in list(state.stopping):
        if not isinstance(entry.stop_reason, Preempted):
            continue
        claimant = state.entries.get(entry.stop_reason.preemptor)
        undecided = claimant and claimant.phase is Phase.WAITING and not claimants_have_tried
        if claimant is None or (state.now < entry.deadline and not undecided):
            spared |= reprieve(state, entry)
    return spared


def _place_is_free(state: State, entry: JobInfo) -> bool:
    """A job that is there already may stay on a node that takes no new work."""
    cluster = state.cluster
    if not cluster.has_room_for(entry.placement, held=False):
        return False
    if state.quota_trial(entry, entry.usage).obstacle():
        return False
    company = Company(cluster, entry.demand, (cluster.on_paper,))
    if any(company.clash(cluster.hosts[spot.node], spot.task) for spot in entry.placement):
        return False
    # Its claimant may have needed it gone to keep a spread even.
    nodes = {spot.node for spot in entry.placement}
    return not any(
        spot.task.constraints and spot.task.constraints.spread and spot.node in nodes
        for claimant in state.claims
        for spot in claimant.placement
    )
