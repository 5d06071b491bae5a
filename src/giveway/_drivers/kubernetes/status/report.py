"""The status that the leader publishes, for `giveway status`."""

from collections import Counter

import msgspec

import giveway
from giveway._drivers.kubernetes.driver import Driver
from giveway._drivers.kubernetes.status.conditions import Verdict
from giveway._drivers.kubernetes.status.mig_state import mig_state
from giveway._drivers.kubernetes.sync.desired_jobs import DesiredJob
from giveway._drivers.kubernetes.sync.pod_info import PodInfo
from giveway._engine import Phase
from giveway._kube.objects.kinds import NODES
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.events import Adopted
from giveway._model.job import Checkpointing
from giveway._model.resources import DeviceState, Slice
from giveway._policy.advice import fleet_warnings
from giveway._service.reports import (
    Report,
    idle_report,
    in_gpus,
    reason_report,
    saving_report,
    team_reports,
)

# A ConfigMap holds 1 MiB.
_JOBS_OF_EACH_STATE = 250
_LONGEST_TEXT = 400


def problems_of(driver: Driver, others: list[str]) -> list[str]:
    aside = [
        f"node {name} is set aside: its kubelet keeps rejecting pods."
        for name in driver.fleet.set_aside
    ]
    advice = fleet_warnings(driver.engine.policy, driver.engine.capacity)
    return [*others, *driver.mirror.errors.values(), *advice, *aside[:10]]


def status_of(driver: Driver, verdicts: dict[PodInfo, Verdict], problems: list[str]) -> Report:
    engine = driver.engine
    by_state: dict[str, list[DesiredJob | PodInfo]] = {"running": [], "stopping": [], "waiting": []}
    for picture in driver.briefing.told.values():
        event = picture.event
        if not isinstance(event, Adopted):
            by_state["waiting"].append(picture)
        elif not event.external:
            by_state["stopping" if event.stopping else "running"].append(picture)
    by_state["running"].sort(key=lambda each: not _is_idle(driver, each))
    held = {m.group: m for m in verdicts if not m.job_id}
    by_state["waiting"] += held.values()
    return {
        "server": {"version": giveway.__version__, "nodes": len(driver.fleet.nodes)},
        "problems": problems_of(driver, problems),
        "models": _models(driver),
        "mig": msgspec.to_builtins(mig_state(driver)),
        "teams": [
            team
            for team in team_reports(engine)
            if team["used"] or team["name"] in engine.policy.teams
        ][:1000],
        "job_counts": {state: len(jobs) for state, jobs in by_state.items()},
        "jobs": [
            _job(driver, each, state)
            if isinstance(each, DesiredJob)
            else _held(each, verdicts[each])
            for state, jobs in by_state.items()
            for each in jobs[:_JOBS_OF_EACH_STATE]
        ],
    }


def _is_idle(driver: Driver, picture: DesiredJob | PodInfo) -> bool:
    return isinstance(picture, DesiredJob) and driver.engine.is_marked_idle(picture.event.job.id)


def _models(driver: Driver) -> list[Report]:
    counts: dict[tuple[str, Slice], Counter[str]] = {}
    for name, node in driver.fleet.nodes.items():
        found = driver.mirror.get(NODES, "", name)
        for card, devices in Counter(node.devices).items():
            count = counts.setdefault((card.model, card.slice), Counter())
            count["devices"] += devices
            count["cordoned"] += devices * bool(found and found.spec.unschedulable)
            count["failed"] += devices * (card.state is not DeviceState.OPEN)
    return [
        {
            "model": model or None,
            "slice": str(cut) or None,
            **{key: count[key] for key in ("devices", "cordoned", "failed")},
            "gpus": in_gpus(count["devices"] * cut.size),
            "free": in_gpus(driver.engine.free_gpus(model, cut)),
        }
        for (model, cut), count in sorted(counts.items())
    ]


def _job(driver: Driver, picture: DesiredJob, state: str) -> Report:
    event, job = picture.event, picture.event.job
    view = driver.engine.job(job.id)
    reason = reason_report(view.reason, driver.clock.now()) if view else None
    running = isinstance(event, Adopted)
    return {
        "id": job.id,
        "pods": len(picture.members),
        "user": job.user,
        "team": job.team,
        "tier": view.tier if view else job.tier,
        "state": state,
        "standing": view.quota_class if view and view.phase is Phase.RUNNING else None,
        "over_cap": bool(view and view.over_cap),
        "reason": reason and reason | {"text": reason["text"][:_LONGEST_TEXT]},
        "gpus": in_gpus(view.gpus if view else job.request.gpus),
        **saving_report(job.checkpointing, picture.saving),
        "idle": idle_report(view, driver.clock.now()),
        "preemptions": event.progress.preemptions,
        "submitted_at": job.submitted_at,
        "waiting_since": None if running else event.progress.waiting_since or job.submitted_at,
        "started_at": event.started_at if isinstance(event, Adopted) else None,
    }


def _held(member: PodInfo, verdict: Verdict) -> Report:
    traits, group = member.traits, member.group
    pods = [each for each in group.members if each.is_pending and not each.job_id] if group else []
    return {
        "id": group.id if group and len(pods) > 1 else member.pod.id,
        "pods": len(pods),
        **{key: traits and getattr(traits, key) for key in ("user", "team", "tier")},
        "state": "waiting",
        "standing": None,
        "over_cap": False,
        "reason": {"kind": verdict.reason, "text": verdict.message[:_LONGEST_TEXT]},
        "gpus": sum(each.part.devices for each in pods),
        **saving_report(traits.checkpointing if traits else Checkpointing(), NO_CHECKPOINTS),
        "idle": None,
        "preemptions": 0,
        "submitted_at": member.born_at,
        "waiting_since": member.born_at,
        "started_at": None,
    }
