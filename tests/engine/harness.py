"""This harness lets a test read like a story. Every step is checked against the invariants."""

import itertools
import json
from dataclasses import dataclass, field

from msgspec.structs import replace

from giveway._engine import Engine, Phase
from giveway._model import decisions, events
from giveway._model.checkpoints import CheckpointStats
from giveway._model.gates import Gate, Sweep
from giveway._model.job import Checkpointing, Job
from giveway._model.reasons import Preempted, Requeued
from giveway._model.resources import (
    UNLIMITED,
    WHOLE,
    Binding,
    Device,
    DeviceState,
    Node,
    Request,
    Task,
)
from giveway._policy.load import parse_policy
from giveway._protocol.task_numbers import TaskNumbers, task_id
from giveway._protocol.units import parse_duration
from tests.engine.invariants import Auditor

SAVE_TIME = 30
SPANS = ("time_limit", "grace", "return_delay")


def seconds(span):
    return parse_duration(span) if isinstance(span, str) else span


@dataclass(eq=False)
class StoryJob:
    """A StoryJob is one job of a story, with all that has happened to it."""

    cluster: "Cluster" = field(repr=False)
    job: Job
    work_left: float | None
    exits: bool
    starts: list = field(default_factory=list)
    notices: list = field(default_factory=list)
    promotions: list = field(default_factory=list)
    flags: list = field(default_factory=list)
    placement: tuple = ()
    gone_at: float | None = None
    interrupted: bool = False
    outcome: str | None = None
    ended_at: float | None = None
    seconds_run: float = 0.0
    exit_codes: tuple = ()
    """What its runs exit with, one after another. After these, it exits with 0."""
    gate: Gate | None = None
    """Its gate, as a driver would have stored it."""
    sweep: Sweep | None = None
    tasks: list = field(default_factory=list)
    """If it is a sweep, the tasks that have been made."""
    end_reason: object = None

    @property
    def id(self):
        return self.job.id

    @property
    def view(self):
        return self.cluster.engine.job(self.id)

    @property
    def running(self):
        return self.view is not None and self.view.phase is Phase.RUNNING

    @property
    def waiting(self):
        return self.view is not None and self.view.phase in (Phase.WAITING, Phase.NOMINATED)

    @property
    def gated(self):
        return self.view is not None and self.view.phase is Phase.GATED

    @property
    def reason(self):
        return self.view.reason

    @property
    def quota_class(self):
        return self.view.quota_class

    @property
    def nodes(self):
        return sorted(binding.node for binding in self.placement)

    @property
    def devices(self):
        return [card for binding in self.placement for card in binding.devices]

    @property
    def claimed(self):
        """The names of the devices that its claims have, without their nodes'."""
        claimed = (each for binding in self.placement for each in binding.claimed)
        return sorted(each.device.partition("/")[2] for each in claimed)

    @property
    def preempted_for(self):
        reason = self.notices[-1].reason if self.notices else None
        return self.cluster.jobs[reason.preemptor] if isinstance(reason, Preempted) else None

    @property
    def cause(self):
        return self.notices[-1].reason.cause


class Cluster:
    """A Cluster drives an engine on a simulated clock, and plays the part of its jobs."""

    def __init__(self, auditor=Auditor):
        self.now = 1_000_000.0
        self.date_ahead = 0.0
        self.drains = {}
        self.document = {}
        self.engine = Engine(parse_policy(""))
        self._make_auditor = auditor
        self.auditor = auditor(self.engine)
        self.nodes = {}
        self.jobs = {}
        self.evictions = []
        self.decisions = []
        self._ids = itertools.count(1)

    # Setting the scene.

    def add_nodes(self, count, gpus, model="", cpus=None, memory=None, gpu_memory=0, **more):
        """`gpus` is a count, or the cards themselves."""
        if isinstance(gpus, int):
            models = model if isinstance(model, list) else [model] * gpus
            gpus = [Device(each, memory=gpu_memory) for each in models]
        cards = tuple(gpus)
        cpu = UNLIMITED if cpus is None else cpus * WHOLE
        for _ in range(count):
            self.set_node(Node(f"n{len(self.nodes)}", cards, cpu, memory or UNLIMITED, **more))
        return self

    def set_node(self, node):
        self.nodes[node.name] = node
        self.send(events.NodeChanged(node))

    def remove_node(self, name):
        there = [story for story in self.jobs.values() if name in story.nodes]
        for story in there:
            story.placement, story.gone_at = (), None
        del self.nodes[name]
        self.send(*(events.JobRemoved(story.id) for story in there), events.NodeRemoved(name))

    def set_cards(self, name, numbers, state=DeviceState.FAILED):
        node = self.nodes[name]
        cards = (replace(c, state=state) if n in numbers else c for n, c in enumerate(node.devices))
        self.set_node(replace(node, devices=tuple(cards)))

    def policy(self, **sections):
        self.document.update(sections)
        policy = parse_policy(json.dumps(self.document))
        self._absorb(self.auditor.set_policy(self.now, policy))
        return self

    def team(self, name, **rules):
        teams = self.document.get("teams", {})
        return self.policy(teams={**teams, name: {**teams.get(name, {}), **rules}})

    def reserve(self, name="class", *, after="1h", duration="2h", **entry):
        """Add a reservation to the policy, and return when it starts. With no team, maintenance."""
        start = self.now + seconds(after)
        entry |= {"start": start + self.date_ahead, "duration": f"{seconds(duration)}s"}
        self.policy(reservations={**self.document.get("reservations", {}), name: entry})
        return start

    def drain(self, **entries):
        self.drains = entries
        self.auditor.set_drains(entries)
        self.send()

    def set_date(self, ahead):
        self.date_ahead = seconds(ahead)
        self.send(events.ClockSet(self.date_ahead))

    def booking(self, name="class"):
        return next((view for view in self.engine.bookings() if view.period.name == name), None)

    def guarantee(self, **gpus):
        for name, amount in gpus.items():
            self.team(name, guarantee=amount)
        return self

    def make(
        self,
        team="a",
        gpus=1,
        *,
        tasks=1,
        share=1.0,
        cpus=0,
        memory=0,
        models=(),
        extended=(),
        constraints=None,
        apart=True,
        device_request=None,
        claims=None,
        topology=None,
        tier="standard",
        user=None,
        checkpoint="on-notice",
        duration=None,
        exits=True,
        exit_codes=(),
        **traits,
    ):
        task = Task(
            gpus,
            round(share * WHOLE),
            cpus * WHOLE,
            memory,
            extended,
            constraints,
            device_request=device_request,
            claims=claims,
        )
        if "due_in" in traits:
            traits["deadline"] = self.now + self.date_ahead + seconds(traits.pop("due_in"))
        job = Job(
            id=f"{team}{next(self._ids)}",
            team=team,
            user=user or team,
            tier=tier,
            request=Request((task.as_requested(),) * tasks, tuple(models), apart, topology),
            submitted_at=self.now,
            checkpointing=Checkpointing.parse(checkpoint),
            **{key: seconds(value) if key in SPANS else value for key, value in traits.items()},
        )
        self.jobs[job.id] = StoryJob(self, job, seconds(duration), exits, exit_codes=exit_codes)
        return self.jobs[job.id]

    def submission(self, *args, after=(), after_any=(), begin=None, array=None, **traits):
        """Make a job, and the event that submits it. With `array`, it is a sweep of so many."""
        at_once = traits.pop("at_once", None)
        story = self.make(*args, **traits)
        if after or after_any or begin:
            story.gate = Gate(
                after=tuple(getattr(each, "id", each) for each in after),
                after_any=tuple(getattr(each, "id", each) for each in after_any),
                not_before=begin and self.now + seconds(begin),
            )
        if array:
            story.sweep = Sweep(TaskNumbers.parse(f"1-{array}"), at_once)
        return story, events.Submitted(story.job, gate=story.gate, sweep=story.sweep)

    def submit(self, *args, **traits):
        story, event = self.submission(*args, **traits)
        self.send(event)
        return story

    def task_of(self, sweep, number):
        """Make one of a sweep's tasks a job of the story."""
        sweep.sweep = sweep.sweep._replace(uncreated=sweep.sweep.uncreated.without(number))
        job = replace(sweep.job, id=task_id(sweep.id, number), sweep_id=sweep.id)
        task = StoryJob(self, job, sweep.work_left, sweep.exits, exit_codes=sweep.exit_codes)
        self.jobs[job.id] = task
        sweep.tasks.append(task)
        return task

    def run(self, *args, since="10m", **traits):
        """A job that has been running for a while, as have those started before it."""
        story = self.submit(*args, **traits)
        assert story.running, story.reason
        self.advance(since)
        return story

    def external(self, team, node, cards):
        story = self.make(team, len(cards))
        story.placement = (Binding(node, tuple(cards), story.job.request.tasks[0]),)
        self.send(events.Adopted(story.job, story.placement, self.now, external=True))
        return story

    # Moving on.

    def send(self, *batch):
        self._absorb(self.auditor.handle(self.now, batch))

    def finish(self, story, exit_code=0):
        story.gone_at = None
        self.send(events.RunEnded(story.id, exit_code=exit_code))

    def hold(self, story, by="owner"):
        story.gate = replace(story.gate or Gate(), held_by=by)
        self.send(events.GateChanged(story.id, story.gate))

    def release(self, story):
        self.hold(story, by=None)

    def requeue(self, story):
        self.send(events.StopRequested(story.id, Requeued("owner")))

    def restart(self):
        """Tell a new engine of the jobs, as a driver would from what it has stored."""
        batch = [events.ClockSet(self.date_ahead), *map(events.NodeChanged, self.nodes.values())]
        for story in self.jobs.values():
            if story.outcome:
                continue
            view = story.view
            if not story.placement:
                batch.append(events.Submitted(story.job, view.progress, story.gate, story.sweep))
                continue
            notice = story.notices[-1] if story.interrupted else None
            adopted = events.Adopted(
                story.job,
                story.placement,
                story.starts[-1],
                view.progress,
                protected=view.quota_class == "protected",
                stopping=notice and events.Stopping(notice.reason, notice.deadline),
                gate=story.gate,
            )
            batch.append(adopted)
        batch.append(self.engine.persistent_state(self.now))
        self.engine = Engine(self.engine.policy)
        self.auditor = self._make_auditor(self.engine)
        if self.drains:
            self.auditor.set_drains(self.drains)
        self.send(*batch)

    def measure(self, span, peaks, every=60):
        """Time passes, with a measurement of each of these jobs every so often."""
        for _ in range(round(seconds(span) / every)):
            self.advance(every)
            since = self.now - every
            self.send(*(events.Measured(s.id, since, self.now, peak) for s, peak in peaks.items()))
        return self

    def report_saves(self, story, **stats):
        self.send(events.CheckpointStatsChanged(story.id, CheckpointStats(**stats)))

    def cancel(self, story):
        if story.sweep and story.sweep.uncreated:
            story.sweep = story.sweep._replace(uncreated=TaskNumbers(), has_failures=True)
        self.send(events.CancelRequested(story.id, "owner"))

    def update(self, story, tier=None, time_limit=None):
        self.send(events.JobUpdated(story.id, tier or story.job.tier, seconds(time_limit)))

    def next_moment(self):
        moments = [self.engine.next_wake(), *(story.gone_at for story in self.jobs.values())]
        return min((moment for moment in moments if moment is not None), default=None)

    def advance(self, span):
        end = self.now + seconds(span)
        while (moment := self.next_moment()) is not None and moment <= end:
            self._step(moment)
        self.now = end
        return self

    def settle(self, most_steps=2000):
        """Run until nothing more will happen. A loop of evictions never gets there."""
        for _ in range(most_steps):
            if (moment := self.next_moment()) is None:
                return self
            self._step(moment)
        raise AssertionError(f"no end after {len(self.evictions)} evictions")

    def _step(self, moment):
        self.now = max(self.now, moment)
        gone = [s for s in self.jobs.values() if s.gone_at is not None and s.gone_at <= self.now]
        for story in gone:
            story.gone_at = None
        self.send(*map(self._end_of_run, gone))

    def _end_of_run(self, story):
        if story.interrupted or not story.exit_codes:
            return events.RunEnded(story.id, story.interrupted)
        exit_code, *story.exit_codes = story.exit_codes
        return events.RunEnded(story.id, exit_code=exit_code)

    def _create_task(self, job_id):
        sweep_id, _, number = job_id.rpartition(".")
        sweep = self.jobs[sweep_id]
        assert int(number) == sweep.sweep.uncreated.first, "a task was made out of turn"
        return self.task_of(sweep, int(number))

    def _absorb(self, made):
        self.decisions += made
        for decision in made:
            story = self.jobs.get(decision.job_id) or self._create_task(decision.job_id)
            match decision:
                case decisions.Gated():
                    story.gate = decision.gate
                case decisions.Enqueue():
                    story.gate = None
                    story.job = replace(story.job, queued_at=self.now)
                case decisions.Start():
                    story.starts.append(self.now)
                    story.placement, story.interrupted = decision.placement, False
                    if story.work_left is not None:
                        story.gone_at = self.now + story.work_left
                case decisions.GiveNotice():
                    if not story.interrupted:
                        self._take_notice(story, decision)
                case decisions.CancelEviction():
                    story.interrupted = False
                    if story.work_left is not None:
                        story.gone_at = max(self.now, story.starts[-1] + story.work_left)
                case decisions.Stop():
                    story.interrupted = True
                    story.gone_at = self.now if story.exits else None
                case decisions.Requeue() | decisions.Finish():
                    if story.placement:
                        story.seconds_run += self.now - (story.starts or [self.now])[-1]
                    story.placement = ()
                    if isinstance(decision, decisions.Finish):
                        story.outcome, story.ended_at = decision.outcome, self.now
                        story.end_reason = decision.reason
            self._follow_deadline(story, decision)

    def _follow_deadline(self, story, decision):
        if isinstance(decision, decisions.Promote):
            story.job = story.job.promoted_to(decision.reason.tier)
            story.promotions.append(self.now)
        elif isinstance(decision, decisions.FlagDeadline):
            story.flags.append((decision.reason.kind, self.now))

    def _take_notice(self, story, notice):
        story.notices.append(notice)
        story.interrupted = True
        if isinstance(notice.reason, Preempted):
            self.evictions.append(story)
        saves = story.job.checkpointing.on_notice
        if saves and story.work_left is not None:
            story.work_left -= self.now - story.starts[-1]
        story.gone_at = self.now + SAVE_TIME if saves and story.exits else None
