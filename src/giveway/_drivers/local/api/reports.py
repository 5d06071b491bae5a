"""This module builds the server's JSON reports. `_protocol.status` describes their keys."""

import os
from typing import cast

import msgspec

import giveway
from giveway._drivers.local.api import requests
from giveway._drivers.local.api.drains import calendar_of
from giveway._drivers.local.api.job_reports import JobReports
from giveway._drivers.local.api.mig_layouts import mig_state
from giveway._drivers.local.api.outside_use import current_reason
from giveway._drivers.local.api.targets import Target
from giveway._drivers.local.driver import LocalDriver
from giveway._drivers.local.host.machine import Slot
from giveway._drivers.local.host.users import User
from giveway._model.resources import WHOLE
from giveway._protocol.status import (
    DeadlineStatus,
    GpuStatus,
    JobStatus,
    JobStory,
    ReasonStatus,
    SchedulerStatus,
    ServerStatus,
)
from giveway._service.reports import (
    deadline_report,
    idle_report,
    in_gpus,
    mig_change_reports,
    team_reports,
)
from giveway._store.records import JobRecord, JobState, RunRecord


def status_report(driver: LocalDriver, caller: User, request: requests.Status) -> SchedulerStatus:
    listing = LiveJobReports(driver, caller).listed(request)
    return {
        "server": server_report(driver),
        "problems": driver.problems() + driver.executor.hooks.failures_of(caller.name),
        "calendar": calendar_of(driver),
        "gpus": gpu_reports(driver),
        "mig": msgspec.to_builtins(mig_state(driver)),
        "mig_changes": mig_change_reports(driver.loop.engine),
        "teams": team_reports(driver.loop.engine),
        **cast(SchedulerStatus, listing),
    }


def server_report(driver: LocalDriver) -> ServerStatus:
    policy_file = driver.loop.policy_file
    visibility = driver.machine.visibility
    return {
        "version": giveway.__version__,
        "pid": os.getpid(),
        "home": str(driver.home.path),
        "shared": driver.home.is_shared,
        "virtual": driver.machine.virtual,
        "gpus": len(driver.machine.served_gpus),
        "visible_devices": visibility.devices if visibility else None,
        "policy": str(policy_file.path) if policy_file.in_use else None,
        "prices": policy_file.policy.prices,
        "currency": policy_file.policy.currency,
        "now": driver.clock.now(),
    }


class LiveJobReports(JobReports):
    """These are reports on jobs with what the engine and the GPUs say of them now."""

    def __init__(self, driver: LocalDriver, caller: User) -> None:
        super().__init__(driver.home, driver.journal, caller, driver.clock.now())
        self._driver = driver
        self.date_ahead = driver.loop.date_ahead
        self.virtual = driver.machine.virtual
        self.cards_of = lambda run: driver.machine.slot_numbers(run.devices)

    def add_live_state(self, report: JobStatus, record: JobRecord) -> None:
        driver = self._driver
        view = driver.loop.engine.job(record.id)
        if view is None:
            return
        run = driver.journal.runs.get(record.id)
        report["tier"] = view.tier
        report["standing"] = view.quota_class if run else None
        report["over_cap"] = view.over_cap
        report["reason"] = current_reason(driver, view.reason, self.now, record.spec.request)
        report["gpus"] = in_gpus(view.gpus)
        report["idle"] = idle_report(view, self.now)
        report["utilisation"] = driver.monitoring.utilisation.get(record.id)
        report["overdue_at"] = view.starving_at
        if run and run.task.share < WHOLE:
            allowance = driver.machine.min_memory_allowance(run.devices, run.task.share)
            report["gpu_memory_mib"] = allowance

    def deadline_of(self, record: JobRecord, report: JobStatus) -> DeadlineStatus:
        view = None if report["ended_at"] else self._driver.loop.engine.job(record.id)
        if deadline := deadline_report(view, self.date_ahead):
            return {**deadline, "promoted_from": record.promoted_from}
        return super().deadline_of(record, report)

    def reason_to_wait(self, record: JobRecord) -> ReasonStatus | None:
        view = self._driver.loop.engine.job(record.id)
        reason = view.reason if view else record.reason
        return current_reason(self._driver, reason, self.now, record.spec.request)

    def story(self, target: Target) -> JobStory:
        story = super().story(target)
        reason = story["reason"]
        latest = story["decisions"][-1]["reason"] if story["decisions"] else None
        # The stored reason cannot name the outside processes that the job still waits for.
        may_wait_for_them = target.state is JobState.WAITING and self._driver.external.pids
        if may_wait_for_them and reason and latest and latest["kind"] == reason["kind"]:
            latest["text"] = reason["text"]
        return story


def gpu_reports(driver: LocalDriver) -> list[GpuStatus]:
    """Report each GPU that is served, and each such MIG slice that has not been deleted."""
    return [
        _gpu_report(driver, number, slot)
        for number, slot in enumerate(driver.machine.slots)
        if slot.is_served and (slot.parent is None or slot.slice.size)
    ]


def _gpu_report(driver: LocalDriver, number: int, slot: Slot) -> GpuStatus:
    machine = driver.machine
    reading = slot.reading
    runs = _runs_on(driver, slot)
    allocated = sum(run.task.share for run in runs)
    return {
        "index": number,
        "uuid": None if machine.virtual else slot.device,
        "model": slot.model,
        "virtual": machine.virtual,
        "mig_on": not slot.slice.size,
        "mig_profile": slot.slice.profile or None,
        "slice_of": machine.slots.index(slot.parent) if slot.parent else None,
        "state": machine.state_of(slot),
        "fault": slot.fault,
        "jobs": [run.job_id for run in runs],
        "share_given": in_gpus(allocated * WHOLE // max(slot.slice.size, 1)),
        "outside": [
            {"user": use.user, "team": use.team, "pids": pids}
            for use, pids in driver.external.pids.items()
            if use.slot_number == number
        ],
        "utilisation": reading.utilisation if reading else None,
        "memory_used_mib": reading.memory_used_mib if reading else None,
        "memory_mib": reading.memory_mib if reading else None,
    }


def _runs_on(driver: LocalDriver, slot: Slot) -> list[RunRecord]:
    return [run for run in driver.journal.runs.values() if slot.device in run.devices]
