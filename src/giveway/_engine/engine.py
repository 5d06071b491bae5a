"""The engine's one door: events and the time go in, decisions come out."""

from collections.abc import Iterable
from typing import Protocol, assert_never

from msgspec.structs import replace

from giveway._engine import claims, elastic, idle, spending, stopping, views
from giveway._engine.costs import Judge
from giveway._engine.cycle import Cycle
from giveway._engine.entry import ALLOCATED, JobInfo, Phase
from giveway._engine.reprieve import reprieve
from giveway._engine.standby import keep_place, take_kept_place
from giveway._engine.state import State
from giveway._engine.timers import earliest
from giveway._model import events
from giveway._model.decisions import Decision
from giveway._model.job import Job
from giveway._model.progress import JobProgress
from giveway._model.reasons import HELD_BY_POLICY, Cancelled, DevicesUnavailable, Reason, Resized
from giveway._model.resources import ALL_MODELS, Amounts, Node, Request, Slice
from giveway._policy.fitting import with_full_model_names
from giveway._policy.schema import Policy


class Scheduler(Protocol):
    """What a driver needs. The baselines offer it too."""

    def handle(self, now: float, batch: Iterable[events.Event] = ()) -> list[Decision]: ...

    def next_wake(self) -> float | None: ...


class Engine:
    def __init__(self, policy: Policy, judge: Judge | None = None) -> None:
        self.state = State(policy, judge or Judge())
        self._cycle = Cycle(self.state)
        self._stated_policy = policy
        self._models: list[str] = []
        self._claims_in_doubt = False
        self._fleet_changed = False
        self._taken_by_others: set[str] = set()
        self._measured: dict[JobInfo, None] = {}

    def handle(self, now: float, batch: Iterable[events.Event] = ()) -> list[Decision]:
        """Apply events that happened together, then schedule. Time never runs backwards."""
        state = self.state
        state.now = max(state.now, now)
        for event in batch:
            state.recent_events.append(event)
            self._apply(event)
        if self._fleet_changed:
            models = [
                model for model, gpus in self.capacity.items() if gpus and model != ALL_MODELS
            ]
            if models != self._models:
                self._models = models
                self._fit_policy()
            for entry in state.elastic:
                elastic.seat(state, entry, elastic.whole_placement(entry)[0])
            for bucket in state.queue.buckets():
                state.queue.make_due(bucket)
        if self._claims_in_doubt or self._fleet_changed:
            claims.drop_broken(state, self._taken_by_others)
        self._taken_by_others.clear()
        self._claims_in_doubt = self._fleet_changed = False
        self._cycle.run()
        if self._measured:
            idle.judge(state, list(self._measured))
            self._measured.clear()
            if state.freed:
                self._cycle.run()
        decisions, state.decisions = state.decisions, []
        return decisions

    def set_policy(self, now: float, policy: Policy) -> list[Decision]:
        state = self.state
        state.now = max(state.now, now)
        self._stated_policy = policy
        self._fit_policy()
        return self.handle(now)

    def _fit_policy(self) -> None:
        state, policy = self.state, with_full_model_names(self._stated_policy, self._models)
        if policy != state.policy:
            memory = self.persistent_state(state.now)
            state.replace_policy(policy)
            self._remember(memory)
            self._claims_in_doubt = True

    def next_wake(self) -> float | None:
        """When `handle` must be called again, even if nothing has happened."""
        state = self.state
        timers = (state.alarms, state.growths, state.queue.wakes, state.queue.rests)
        return earliest(*(timer.earliest() for timer in timers))

    def why_never(self, job: Job) -> Reason | None:
        """Why the job could not run even on an idle fleet with every card open."""
        offers = self.state.offers.of(job.request, self.state.teams.get(job.team))
        return (
            offers
            if isinstance(offers, Reason) and not isinstance(offers, DevicesUnavailable)
            else None
        )

    @property
    def policy(self) -> Policy:
        return self.state.policy

    @property
    def steps(self) -> int:
        """How much searching the last call took."""
        return self._cycle.planner.steps

    @property
    def capacity(self) -> Amounts:
        return self.state.cluster.capacity

    def job(self, job_id: str) -> views.JobView | None:
        entry = self.state.entries.get(job_id)
        return views.view_job(self.state, entry) if entry else None

    def jobs(self) -> list[views.JobView]:
        """Those that hold GPUs, or have a place kept."""
        found = {**self.state.placed, **self.state.stopping}
        return [views.view_job(self.state, e) for e in found if not (e.standby or e.core)]

    def borrowed_fraction(self, job_id: str) -> float | None:
        entry = self.state.entries.get(job_id)
        return views.borrowed_part(entry) if entry else None

    def spend_limits_used(self) -> dict[str, float]:
        return spending.spend_limits_used(self.policy, self.state.spending.hours)

    def spent_since(self, moment: float) -> events.Hours:
        """As it was last told, unless that was earlier."""
        return self.state.spending.hours if self.state.spending.known_at >= moment else {}

    @property
    def over_budget(self) -> set[str]:
        return self.state.spending.exhausted

    def free_gpus(self, model: str, cut: Slice) -> int:
        return self.state.cluster.gpus_free_of([model], [cut])

    def queue_order(self, *, everyone: bool = False) -> list[str]:
        """The ids of the waiting jobs, in turn. With `everyone`, those that have none follow."""
        aside = (b.entries for b in self.state.queue.buckets() if everyone and b.aside)
        entries = [*self._cycle.line(), *(entry for alike in aside for entry in alike)]
        return list(dict.fromkeys(entry.job.id for entry in entries))

    def waiting(self) -> list[tuple[views.JobView, int]]:
        """Of each kind of waiting job, the one that has waited longest, and how many there are."""
        state = self.state
        kinds = [
            *(b.entries for b in state.queue.buckets()),
            *([e] for e in state.claims if not e.standby),
        ]
        longest = (min(alike, key=lambda entry: entry.waiting_since) for alike in kinds)
        return [
            (views.view_job(state, e), len(alike)) for e, alike in zip(longest, kinds, strict=True)
        ]

    def is_marked_idle(self, job_id: str) -> bool:
        entry = self.state.entries.get(job_id)
        return bool(entry and entry.quiet and entry.quiet.flagged)

    def unmet_requests(self) -> dict[Request, int]:
        """Count the waiting jobs by their request, leaving out those that only the policy holds."""
        counts = {
            request: sum(
                len(b.entries) for b in buckets if not isinstance(b.reason, HELD_BY_POLICY)
            )
            for request, buckets in self.state.queue.by_demand.items()
        }
        return {request: count for request, count in counts.items() if count}

    def urgent_state(self) -> object:
        """Return the part of the persistent state whose changes should be stored at once."""
        state = self.state
        return dict(state.calm.shrinks), list(state.reclaims), state.spending.exhausted

    def nodes(self) -> list[Node]:
        return [host.node for host in self.state.cluster.hosts.values()]

    def short_of_nodes(self) -> set[str]:
        """The waiting jobs that more nodes would let start."""
        return views.short_of_nodes(self.state)

    def reserved_nodes(self) -> dict[str, bool]:
        """Nodes on which room is kept for a job, and whether it only waits for victims to go."""
        state = self.state
        claimed = {spot.node: True for entry in state.claims for spot in entry.placement}
        return {host.node.name: False for host in state.cluster.kept_hosts} | claimed

    def teams(self) -> list[views.TeamView]:
        return views.view_teams(self.state)

    def persistent_state(self, now: float) -> events.PersistentState:
        state, now = self.state, max(now, self.state.now)
        teams = state.teams.by_name.values()
        return events.PersistentState(
            at=now,
            past_surplus={t.name: past for t in teams if (past := t.surplus.remembered(now))},
            past_use={t.name: past for t in teams if (past := t.use_by_user.remembered(now))},
            overtaken_since={
                job_id: entry.passed_since
                for job_id, entry in state.entries.items()
                if entry.passed_since is not None
            },
            shrinks=dict(state.calm.shrinks),
            reclaims=list(state.reclaims),
            spent=state.spending.hours,
        )

    def _apply(self, event: events.Event) -> None:
        state = self.state
        match event:
            case events.Submitted(job, history):
                self._submit(job, history)
            case events.Adopted():
                self._adopt(event)
            case events.NodeChanged(node):
                state.cluster.set_node(node)
                state.offers.forget()
                state.touch(freed=True)
                self._fleet_changed = True
            case events.NodeRemoved(name):
                state.remove_node(name)
                state.offers.forget()
                self._fleet_changed = True
            case events.DisruptionBudgetChanged(name, allowed):
                state.budgets.pop(name, None)
                if allowed is not None:
                    state.budgets[name] = allowed
                state.touch()
            case events.Spent(hours):
                self._note_spending(hours, state.now)
            case events.PersistentState():
                self._remember(event)
            case _:
                # A driver may learn late that a job has gone, so news of unknown jobs is harmless.
                if entry := state.entries.get(event.job_id):
                    self._apply_to(entry, event)

    def _apply_to(self, entry: JobInfo, event: events.JobEvent) -> None:
        state = self.state
        match event:
            case events.RunEnded(_, interrupted):
                if entry.phase in ALLOCATED:
                    stopping.finish(state, entry, interrupted)
            case events.JobRemoved():
                state.withdraw(entry)
                self._claims_in_doubt |= any(map(claims.needs_company, state.claims))
            case events.StopRequested(_, reason):
                stopping.request_stop(state, entry, reason)
            case events.Saved(_, at, since_notice):
                stopping.note_save(state, entry, at, since_notice)
            case events.CheckpointStatsChanged(_, saving):
                entry.saving, entry.exposure = saving, None
                state.touch()
            case events.Measured():
                idle.note(state, entry, event)
                self._measured[entry] = None
            case events.Snoozed(_, until):
                idle.snooze(state, entry, until)
            case events.CancelRequested(_, by):
                if not entry.outside:
                    stopping.cancel(state, entry, Cancelled(by))
            case events.JobUpdated(_, tier, time_limit):
                self._amend(entry, tier, time_limit)
            case _:
                assert_never(event)

    def _amend(self, entry: JobInfo, tier: str, time_limit: float | None) -> None:
        state = self.state
        if tier != entry.job.tier:
            entry.passed_since = None
        job = replace(entry.job, tier=tier, time_limit=time_limit)
        state.amend(entry, job, entry.protected)
        if standby := state.standbys.get(job.id):
            state.amend(standby, job, standby.protected)
        if stopping.has_more_time(entry):
            reprieve(state, entry)
        stopping.watch_time_limit(state, entry)
        self._claims_in_doubt = True

    def _note_spending(self, hours: events.Hours, at: float) -> None:
        state = self.state
        state.spending.hours, state.spending.known_at = hours, at
        if state.spending.reckon(state.policy):
            state.touch(freed=True)
            for bucket in state.queue.buckets():
                state.queue.make_due(bucket)

    def _submit(self, job: Job, history: JobProgress) -> None:
        state = self.state
        entry = state.register(job, history)
        wishes = any(part.device_request for part in job.request.tasks)
        offers = state.offers.of(job.request, entry.team) if wishes else None
        if isinstance(offers, list):
            entry.size_as(offers[0].demand)
        state.packing.observe(entry.demand)
        state.move(entry, Phase.WAITING)
        take_kept_place(state, entry)

    def _adopt(self, event: events.Adopted) -> None:
        state = self.state
        entry = state.register(event.job, event.progress)
        entry.outside, entry.started_at = event.external, event.started_at
        protected = event.protected and state.policy.tiers[entry.tier].protected
        placement = state.cluster.with_cards(event.placement, leaving=bool(event.stopping))
        state.assign(entry, placement, protected, event.starving)
        if event.external and entry.gpus and not event.stopping:
            self._taken_by_others.update(spot.node for spot in placement)
        state.move(entry, Phase.RUNNING)
        if entry.job.max_devices:
            elastic.seat(state, entry, placement[0])
        stopping.watch_time_limit(state, entry)
        if event.stopping:
            stopping.begin_stopping(state, entry, event.stopping.reason, event.stopping.deadline)
            if isinstance(event.stopping.reason, Resized):
                keep_place(state, entry, entry.placement)
        self._claims_in_doubt = True

    def _remember(self, memory: events.PersistentState) -> None:
        state = self.state
        state.calm.shrinks.update(memory.shrinks)
        state.reclaims = list(memory.reclaims)
        self._note_spending(memory.spent, memory.at)
        for name, past in memory.past_surplus.items():
            state.teams.get(name).surplus.remember(past, memory.at, state.now)
        for name, past in memory.past_use.items():
            state.teams.get(name).use_by_user.remember(past, memory.at, state.now)
        for job_id, since in memory.overtaken_since.items():
            if (entry := state.entries.get(job_id)) and entry.phase not in ALLOCATED:
                entry.passed_since = since
        for line in state.queue.lines.values():
            line.reorder()
