"""This module checks from outside the engine that gates hold, and that none stays shut for ever."""

from msgspec.structs import replace

from giveway._engine import Phase
from giveway._model import decisions, events, reasons
from giveway._model.gates import Gate

IN_THE_QUEUE = (Phase.WAITING, Phase.NOMINATED)


class GateAuditor:
    """A GateAuditor works out each job's gate from events and ends, not from `Gated` decisions."""

    def __init__(self):
        self.gates = {}
        self.succeeded = {}
        """For each job that has ended, whether it did so well."""
        self.uncreated = {}
        self.at_once = {}
        self.tasks = {}
        self._failed_sweeps = set()
        self._exited_well = set()

    def note(self, event):
        match event:
            case events.Submitted(job) | events.Adopted(job):
                self.succeeded.pop(job.id, None)
                self.gates[job.id] = event.gate or Gate()
                if job.sweep_id:
                    self.tasks[job.sweep_id].add(job.id)
                if getattr(event, "sweep", None):
                    self.tasks[job.id] = set()
                    self._set_sweep(job.id, event.sweep)
            case events.GateChanged(job_id, gate):
                self.gates[job_id] = gate
            case events.SweepChanged(job_id, sweep):
                self._set_sweep(job_id, sweep)
            case events.CancelRequested(job_id) if job_id in self.uncreated:
                self._drop_tasks(job_id, self.uncreated[job_id])
            case events.RunEnded(job_id, interrupted=False, exit_code=0):
                self._exited_well.add(job_id)
            case events.DependencyEnded(job_id, succeeded):
                self.succeeded[job_id] = succeeded
            case events.JobRemoved(job_id):
                self.succeeded[job_id] = False

    def _set_sweep(self, sweep_id, sweep):
        uncreated = {f"{sweep_id}.{number}" for number in sweep.uncreated}
        self._drop_tasks(sweep_id, self.uncreated.get(sweep_id, set()) - uncreated)
        self.uncreated[sweep_id], self.at_once[sweep_id] = uncreated, sweep.at_once
        if sweep.has_failures:
            self._failed_sweeps.add(sweep_id)

    def _drop_tasks(self, sweep_id, task_ids):
        self.succeeded |= dict.fromkeys(task_ids, False)
        self.tasks[sweep_id] |= task_ids
        self.uncreated[sweep_id] = set()

    def check(self, now, made, engine):
        for decision in made:
            self._check_decision(now, decision, engine)
        views = {job_id: view for job_id in self.gates if (view := engine.job(job_id))}
        for view in views.values():
            assert view.progress.retries <= view.job.retries, "retried too often"
            if view.job.id in self.uncreated:
                self._check_sweep(now, view, views)
            elif view.phase is Phase.GATED:
                assert not view.placement, "a gated job holds a place"
                assert view.job.sweep_id or not self._is_open(now, view.job.id), "gated for nothing"
            elif view.phase in IN_THE_QUEUE:
                assert self._may_start(now, view.job), "in the queue past a shut gate"
            after = self.gates[view.job.id].after
            assert all(self.succeeded.get(each, True) for each in after), "waits for ever"

    def _check_decision(self, now, decision, engine):
        job_id = decision.job_id
        match decision:
            case decisions.Enqueue() if job_id not in self.gates:
                sweep_id = job_id.rpartition(".")[0]
                self.uncreated[sweep_id].remove(job_id)
                self.tasks[sweep_id].add(job_id)
                self.gates[job_id] = Gate()
            case decisions.Start():
                assert job_id not in self.uncreated, "a sweep itself started"
                assert self._may_start(now, engine.job(job_id).job), "started past a shut gate"
            case decisions.Requeue(reason=reasons.Exited()):
                pause = min(10 * 2 ** (engine.job(job_id).progress.retries - 1), 640)
                self.gates[job_id] = replace(self.gates[job_id], not_before=now + pause)
            case decisions.Finish(reason=reason):
                self._check_finish(job_id, reason)

    def _check_finish(self, job_id, reason):
        assert job_id not in self.succeeded, "ended twice"
        if isinstance(reason, reasons.DependencyFailed):
            assert self.succeeded[reason.job] is False, "ended for a job that had not failed"
        if isinstance(reason, reasons.TasksEnded):
            assert not self.uncreated[job_id], "a sweep ended with tasks left to make"
            went_well = all([self.succeeded[task] for task in self.tasks[job_id]])  # noqa: C419
            self.succeeded[job_id] = went_well and job_id not in self._failed_sweeps
            return
        self.succeeded[job_id] = job_id in self._exited_well
        if job_id in self.uncreated:
            self._drop_tasks(job_id, self.uncreated[job_id])

    def _is_open(self, now, job_id):
        gate = self.gates[job_id]
        return (
            not gate.held_by
            and now >= (gate.not_before or now)
            and all(self.succeeded.get(each) for each in gate.after)
            and all(each in self.succeeded for each in gate.after_any)
        )

    def _may_start(self, now, job):
        return all(self._is_open(now, each) for each in (job.id, job.sweep_id) if each)

    def _check_sweep(self, now, sweep, views):
        sweep_id = sweep.job.id
        tasks = [views[task] for task in self.tasks[sweep_id] if task in views]
        assert tasks or self.uncreated[sweep_id], "a sweep outlived its tasks"
        active = [task for task in tasks if task.phase is not Phase.GATED]
        at_once = self.at_once[sweep_id] or float("inf")
        assert len(active) <= at_once, "more tasks than at_once"
        could_go = self.uncreated[sweep_id] or any(
            task.phase is Phase.GATED and self._is_open(now, task.job.id) for task in tasks
        )
        if could_go and len(active) < at_once and self._is_open(now, sweep_id):
            in_line = [task for task in active if task.phase is Phase.WAITING]
            tiers = sweep.tier, sweep.job.escalate_to
            assert any(task.tier in tiers for task in in_line), "a sweep has nobody in line"
