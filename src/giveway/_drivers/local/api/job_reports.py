"""This module reports jobs from their records alone, so that it works with no server too.

`_protocol.status` describes the keys. `reports` adds what only a running server knows.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import cast

from giveway._drivers.local.api import requests
from giveway._drivers.local.api.targets import Target, check_filter, find, target_of
from giveway._drivers.local.host.users import User
from giveway._drivers.local.job_paths import checkpoint_folder, output_path
from giveway._drivers.local.state.journal import Journal
from giveway._drivers.local.state.sweeps import SweepTasks
from giveway._model.reasons import AwaitingTasks, Reason, TasksEnded
from giveway._model.status import checkpoint_status
from giveway._protocol.home import Home
from giveway._protocol.status import (
    DeadlineStatus,
    DecisionStatus,
    JobListing,
    JobStatus,
    JobStory,
    ReasonStatus,
    RunStatus,
)
from giveway._protocol.task_numbers import TaskNumbers, split_task_id, task_id
from giveway._service.reports import in_gpus, reason_report
from giveway._store.records import LIVE_STATES, JobRecord, JobState, RunRecord, RunTotals

_RUNNING = (JobState.RUNNING, JobState.STOPPING)
_ENDED_JOBS_SHOWN = 10
_TASKS_SHOWN = 5000
_DECISIONS_SHOWN = 50
_EXIT_UNKNOWN = "its supervisor was killed, or its files were removed, so its exit code is unknown"


class JobReports:
    """This makes the reports on jobs for one caller, at one moment."""

    def __init__(self, home: Home, journal: Journal, caller: User, now: float) -> None:
        self._home = home
        self._journal = journal
        self._store = journal.store
        self._caller = caller
        self.now = now
        self.date_ahead = 0.0
        self.virtual = False
        self.cards_of: Callable[[RunRecord], list[int]] = lambda run: list(run.placement[0].devices)

    def listed(self, request: requests.Status) -> JobListing:
        """Report the jobs that `status` asks for, and count those in each state."""
        check_filter(request.wanted)
        states = request.wanted.get("states")
        counts: dict[str, int] = {}
        targets: list[Target] = []
        if request.jobs:
            named = (find(self._journal, job_id).in_states(states) for job_id in request.jobs)
            for target in filter(None, named):
                for state, count in _counts(target).items():
                    counts[state] = counts.get(state, 0) + count
                targets += self._tasks_in(target, max(_TASKS_SHOWN - len(targets), 0))
        else:
            targets = [each for each in self._chosen(request) if each.in_states(states)]
            for target in targets:
                counts[target.state] = counts.get(target.state, 0) + 1
        shown = self._with_fewer_waiting(targets, request.most_waiting)
        totals = self._store.run_totals(
            [each.id for each in shown if each.record.progress.attempts]
        )
        jobs = [self._report(each, totals.get(each.id, RunTotals())) for each in shown]
        listing: JobListing = {"jobs": jobs, "job_counts": counts}
        if left_out := len(targets) - len(shown):
            listing["waiting_left_out"] = left_out
        return listing

    def _with_fewer_waiting(self, targets: list[Target], most: int | None) -> list[Target]:
        """Reports are made on the scheduler's loop, so none is made that would not be printed."""
        waiting: list[Target] = []
        others: list[Target] = []
        for target in targets:
            (waiting if target.state is JobState.WAITING else others).append(target)
        if most is None or len(waiting) <= most:
            return targets
        waiting.sort(key=lambda target: target.record.spec.user != self._caller.name)
        return others + waiting[:most]

    def _chosen(self, request: requests.Status) -> Iterator[Target]:
        journal = self._journal
        wanted = request.wanted
        asks_for_ended = any(state not in LIVE_STATES for state in wanted.get("states", ()))
        limit = None if request.all or asks_for_ended else _ENDED_JOBS_SHOWN
        records = self._store.ended_jobs(limit, wanted)
        if wanted:
            records += [journal.jobs[job_id] for job_id in self._store.live_ids(wanted)]
        else:
            records += [record for record in journal.jobs.values() if not record.spec.sweep_id]
        for record in sorted(records, key=lambda record: record.serial):
            yield target_of(journal, record)

    def _tasks_in(self, target: Target, most: int) -> list[Target]:
        """Return each task of a sweep. If there are too many, those that have begun come first."""
        tasks = target.group
        if tasks is None:
            return [target]
        by_state = tasks.by_state(target.numbers)
        last = (JobState.DONE, JobState.WAITING, JobState.CANCELLED)
        in_order = sorted(by_state, key=lambda state: state in last)
        numbers = islice((each for state in in_order for each in by_state[state]), most)
        ids = {number: task_id(tasks.record.id, number) for number in sorted(numbers)}
        stored = {record.id: record for record in self._store.jobs_with_ids(list(ids.values()))}
        return [
            Target(
                each, self._journal.jobs.get(each) or stored.get(each) or tasks.new_record(number)
            )
            for number, each in ids.items()
        ]

    def report(self, target: Target) -> JobStatus:
        ended_runs = target.record.progress.attempts - (target.id in self._journal.runs)
        totals = self._store.run_totals([target.id]) if ended_runs else {}
        return self._report(target, totals.get(target.id, RunTotals()))

    def _report(self, target: Target, totals: RunTotals) -> JobStatus:
        """A job's command and values may hold secrets, so only its owner is shown those."""
        record = target.record
        job = record.spec
        progress = record.progress
        run = self._journal.runs.get(record.id)
        is_owner = self._caller.owns(record)
        report: JobStatus = {
            "id": target.id,
            "name": record.name,
            "user": job.user,
            "team": job.team,
            "tier": job.tier,
            "state": record.state,
            "standing": None,
            "over_cap": False,
            "reason": self._reason(record),
            "gpus": in_gpus(self._gpus_last_held(record)),
            "elastic": [job.request.tasks[0].devices, job.max_devices] if job.max_devices else None,
            "gpu_memory_mib": None,
            "cards": self.cards_of(run) if run else [],
            "virtual": self.virtual,
            **cast(JobStatus, checkpoint_status(job.checkpointing, progress.checkpoints)),
            "idle": None,
            "utilisation": None,
            "time_limit": job.time_limit,
            "attempts": progress.attempts,
            "preemptions": progress.preemptions,
            "submitted_at": job.submitted_at,
            "waiting_since": progress.waiting_since if record.state is JobState.WAITING else None,
            "overdue_at": None,
            "started_at": run.started_at if run else None,
            "deadline": None,
            "stop_at": run.stopping.deadline if run and run.stopping else None,
            "ended_at": record.ended_at,
            "exit_code": record.exit_code,
            "ran": totals.ran + (self.now - run.started_at if run else 0),
            "lost": totals.lost,
            "peak_memory_mib": totals.peak_memory,
            "held": bool(record.gate and record.gate.held_by and not record.ended_at),
            "tasks": None,
            "sweep": job.sweep_id,
            "values": record.values if is_owner and job.sweep_id else None,
            "command": record.launch["command"] if is_owner else None,
        }
        if target.group:
            self._sum_up_tasks(report, target, target.group)
        elif not target.has_ended:
            self.add_live_state(report, record)
        if job.deadline is not None:
            report["deadline"] = self.deadline_of(record, report)
        return report

    def deadline_of(self, record: JobRecord, report: JobStatus) -> DeadlineStatus:
        """Report a deadline as far as the records tell, which is all once a job has ended."""
        deadline = _stored_deadline(record)
        ended_at = report["ended_at"]
        date_ahead = record.launch.get("date_ahead_at_end", self.date_ahead)
        if (ended_at + date_ahead if ended_at else self.now + self.date_ahead) > deadline["at"]:
            deadline["state"] = "missed"
        elif ended_at:
            deadline["state"] = "met" if report["state"] == JobState.DONE else "void"
        if ended_at:
            deadline["latest_start"] = deadline["escalate_to"] = None
        return deadline

    def add_live_state(self, report: JobStatus, record: JobRecord) -> None:
        """Add what the engine and the GPUs say of a job. With no server, there is nothing."""

    def reason_to_wait(self, record: JobRecord) -> ReasonStatus | None:
        return reason_report(record.reason, self.now)

    def _reason(self, record: JobRecord) -> ReasonStatus | None:
        if record.state is JobState.FAILED and record.exit_code is None:
            return {"kind": "exit-unknown", "text": _EXIT_UNKNOWN}
        sweep = self._journal.jobs.get(record.spec.sweep_id or "")
        if record.reason is None and sweep and sweep.sweep:  # The task is uncreated.
            if sweep.gate:
                return self.reason_to_wait(sweep)
            return reason_report(AwaitingTasks(sweep.id, sweep.sweep.at_once), self.now)
        return reason_report(record.reason, self.now)

    def _gpus_last_held(self, record: JobRecord) -> int:
        job = record.spec
        size_can_differ = job.max_devices or job.request.tasks[0].device_request
        if size_can_differ and record.ended_at and (runs := self._store.runs_of(record.id)):
            return runs[-1].task.gpus
        return job.request.gpus

    def _sum_up_tasks(self, report: JobStatus, target: Target, tasks: SweepTasks) -> None:
        """Make a sweep's report one of its tasks together."""
        sweep = tasks.record
        state = target.state
        by_state = tasks.by_state(target.numbers)
        # The first task in the sweep's own state speaks for it.
        first = find(self._journal, task_id(sweep.id, by_state[state].first)).record
        runs = list(filter(None, map(self._journal.runs.get, tasks.ids(target.numbers, _RUNNING))))
        report["state"] = state
        report["tasks"] = _counts(target)
        report["ran"] = None
        report["cards"] = sorted({card for run in runs for card in self.cards_of(run)})
        report["started_at"] = sweep.sweep.started_at if runs and sweep.sweep else None
        report["waiting_since"] = (
            sweep.progress.waiting_since if state is JobState.WAITING else None
        )
        if target.has_ended:
            report["ended_at"] = sweep.ended_at or first.ended_at
            report["exit_code"] = first.exit_code
            reason: Reason | None = TasksEnded(state is JobState.DONE)
            if len(by_state) == 1 and state is JobState.CANCELLED:
                reason = first.reason
            report["reason"] = reason_report(reason, self.now)
        elif sweep.gate:
            report["reason"] = self.reason_to_wait(sweep)
        elif first.id in self._journal.jobs:
            report["reason"] = self.reason_to_wait(first)
        else:
            report["reason"] = self._reason(first)

    def story(self, target: Target) -> JobStory:
        """Report one job, with its runs and the latest decisions about it."""
        record = target.record
        is_owners_job = self._caller.owns(record) and not record.sweep
        runs: list[RunStatus] = [
            {
                "attempt": run.attempt,
                "cards": self.cards_of(run),
                "started_at": run.started_at,
                "ended_at": run.ended_at,
                "exit_code": run.exit_code,
                "lost": run.lost,
                "peak_memory_mib": run.peak_memory,
                "reason": reason_report(run.end_reason, self.now),
            }
            for run in self._store.runs_of(record.id)
        ]
        decisions: list[DecisionStatus] = [
            {
                "at": decision.at,
                "action": decision.action,
                "reason": reason_report(decision.reason, decision.at),
            }
            for decision in self._store.decisions_on(record.id, _DECISIONS_SHOWN)
        ]
        story: JobStory = {
            **cast(JobStory, self.report(target)),
            "now": self.now,
            "runs": runs,
            "decisions": decisions,
            "outlook": None,
            "retries": record.progress.retries,
            "at_once": record.sweep.at_once if record.sweep else None,
            "task_numbers": None,
            "tasks_started": None,
            "checkpoint_dir": str(checkpoint_folder(self._home, record)) if is_owners_job else None,
            "output": output_path(record) if is_owners_job else None,
        }
        if target.group:
            by_state = target.group.by_state(target.numbers)
            story["task_numbers"] = {state: str(numbers) for state, numbers in by_state.items()}
            self._add_totals_of_tasks(story, target, target.group)
        return story

    def _add_totals_of_tasks(self, story: JobStory, target: Target, tasks: SweepTasks) -> None:
        job_ids = tasks.ids(target.numbers, JobState)
        by_id = self._store.run_totals(job_ids)
        started = {*by_id, *tasks.ids(target.numbers, _RUNNING)}
        story["tasks_started"] = str(
            TaskNumbers.of([int(split_task_id(each)[1]) for each in started])
        )
        totals = by_id.values()
        story["ran"] = sum(each.ran for each in totals)
        story["lost"] = sum(each.lost or 0 for each in totals)
        story["peak_memory_mib"] = (
            max((each.peak_memory or 0 for each in totals), default=0) or None
        )


def _stored_deadline(record: JobRecord) -> DeadlineStatus:
    """Report the deadline of a job that the engine does not have."""
    job = record.spec
    assert job.deadline is not None
    return {
        "at": job.deadline,
        "state": "on-track",
        "latest_start": job.deadline - (job.time_limit or 0),
        "escalate_to": job.escalate_to,
        "promote_at": None,
        "promotion_refused": None,
        "promoted_from": record.promoted_from,
    }


def _counts(target: Target) -> dict[str, int]:
    if target.tasks is None:
        return {target.state: 1}
    return {state: len(each) for state, each in target.tasks.by_state(target.numbers).items()}
