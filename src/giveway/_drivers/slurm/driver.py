"""This module keeps the engine in line with each poll, and passes its decisions on."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from giveway._drivers.slurm.poll import Poll
from giveway._drivers.slurm.state import StateFile
from giveway._drivers.slurm.translate import RunningJob, key_of, running_job
from giveway._model.decisions import Decision
from giveway._model.events import DemandChanged, Event, NodeChanged, NodeRemoved, PersistentState
from giveway._model.resources import Node
from giveway._policy.schema import CalendarEntry, Policy
from giveway._service.clock import DateClock
from giveway._service.job_sync import JobSync
from giveway._service.loop import LiveLoop
from giveway._service.monitoring import OtherQueue
from giveway._service.policy_file import PolicyFile
from giveway._slurm.jobs import Job


class _PolicyOnSlurm:
    """This is the file's policy without its reservations, for which the engine would stop jobs."""

    def __init__(self, policy_file: PolicyFile) -> None:
        self._file = policy_file
        self.reservations: Mapping[str, CalendarEntry] = {}

    @property
    def policy(self) -> Policy:
        policy = self._file.policy
        # Slurm has no serving jobs. The driver calls a job one if it must not be reclaimed.
        return replace(policy, reservations={}, idle=replace(policy.idle, reclaim_serving=False))

    def poll(self, nodes: Callable[[], Sequence[Node]], date: float) -> None:
        return None


class SlurmDriver:
    """This driver learns only from whole polls. Between them, and in an outage, no job ends."""

    def __init__(self, policy_file: PolicyFile, state: StateFile) -> None:
        self.clock = DateClock()
        self.loop = LiveLoop(self, policy_file, self.clock, additions=_PolicyOnSlurm(policy_file))
        self.engine = self.loop.engine
        self.state = state
        self.jobs = JobSync[RunningJob]()
        self.nodes: dict[str, Node] = {}
        self.free_indexes: dict[str, list[int]] = {}
        self.queue = OtherQueue([], [])
        self.polled_at: float | None = None
        self.problem: str | None = None
        """Why the last poll failed, if it did."""
        self.poll_listeners: list[Callable[[Poll], None]] = []
        """These are called once the engine has had a poll."""
        self.on_decision: Callable[[Decision, RunningJob], None] = lambda decision, job: None
        self._spared: set[str] = set()
        """The keys of the runs that are not to be reclaimed."""
        self.loop.post([state.stored.engine] if state.stored.engine else [])

    def take_poll(self, poll: Poll) -> None:
        """Bring the engine to the state of a poll. A job that has not changed costs little."""
        has_new_nodes = not poll.nodes.keys() <= self.nodes.keys()
        events = self._node_events(poll.nodes)
        known = self.jobs.known
        gone = [job_id for job_id in known if job_id not in poll.running]
        changed = [
            record
            for job_id, record in poll.running.items()
            if has_new_nodes or job_id not in known or known[job_id].record != record
        ]
        events += self._job_events(changed, gone)
        self._spared = {key_of(job.record) for job in known.values() if job.job.serving}
        self.free_indexes = poll.free_indexes
        self.queue = poll.queue
        self.polled_at = poll.at
        self.problem = None
        self.loop.step([*events, DemandChanged(poll.demands)])
        for listener in self.poll_listeners:
            listener(poll)

    def take_record(self, record: Job) -> None:
        """Tell the engine at once of a newer record of a run that it has."""
        if self.is_still_running(record):
            self.loop.step(self._job_events([record]))

    def is_still_running(self, record: Job) -> bool:
        """Say whether the last poll had this very run."""
        known = self.jobs.known.get(record.id)
        return known is not None and key_of(known.record) == key_of(record)

    def let_run_on(self, record: Job, *, for_good: bool = False) -> None:
        """Take back the engine's notice. A new one needs a new warning, and its whole time."""
        if self.is_still_running(record):
            if for_good:
                self._spared.add(key_of(record))
            self.jobs.resend([record.id])
            self.loop.post(self._job_events([self.jobs.known[record.id].record]))

    def _node_events(self, nodes: dict[str, Node]) -> list[Event]:
        """Jobs hold devices by number, so a node that has others by now is entered afresh."""
        old = self.nodes
        changed = [node for name, node in nodes.items() if old.get(name) != node]
        removed = old.keys() - nodes.keys()
        removed |= {
            node.name
            for node in changed
            if node.name in old and _models_of(old[node.name]) != _models_of(node)
        }
        events: list[Event] = []
        if removed:
            known = self.jobs.known.values()
            on_them = [job.job.id for job in known if not removed.isdisjoint(job.record.nodes)]
            events += self.jobs.reconcile(on_them, {})
        self.nodes = nodes
        return [*events, *map(NodeRemoved, removed), *map(NodeChanged, changed)]

    def _job_events(self, records: Iterable[Job], gone: Iterable[str] = ()) -> list[Event]:
        policy = self.engine.policy
        desired = {}
        replaced = list(gone)
        for record in records:
            is_spared = key_of(record) in self._spared
            if job := running_job(record, policy, self.nodes, is_spared=is_spared):
                desired[record.id] = job
            elif record.id in self.jobs.known:
                replaced.append(record.id)
        return self.jobs.reconcile(replaced, desired)

    # The live loop calls these.

    def is_ready(self) -> bool:
        return self.polled_at is not None

    def take_events(self, now: float) -> Iterable[Event]:
        return ()

    def apply_decisions(self, decisions: Sequence[Decision], now: float) -> None:
        for decision in decisions:
            if job := self.jobs.known.get(decision.job_id):
                self.on_decision(decision, job)

    def finish_step(self) -> None:
        pass

    def next_wake(self) -> None:
        return None

    def tiers_in_use(self) -> Mapping[str, str]:
        """A job has a QOS, and takes whichever tier a new policy gives that."""
        return {}

    def set_policy(self, policy: Policy) -> None:
        self.loop.post(self._job_events([job.record for job in self.jobs.known.values()]))

    def save_policy(self, policy_file: PolicyFile) -> None:
        self.state.stored.policy_path = str(policy_file.path)
        self.state.stored.policy_text = policy_file.text
        self.state.save()

    def save_state(self, state: PersistentState) -> None:
        self.state.stored.engine = state
        self.state.save()


def _models_of(node: Node) -> list[str]:
    return [device.model for device in node.devices]
