"""This module builds overview.json and scene.json, which are the fleet as the dashboard draws it.

It reads only the engine and a summary of the queue, so no job's command line can reach a viewer.
"""

from giveway._engine import ALLOCATED, Engine, JobView, Phase
from giveway._model.resources import ALL_MODELS, DeviceState
from giveway._service.monitoring import EXTERNAL, Monitoring
from giveway._service.reports import Report, calendar_reports, in_gpus, team_reports
from giveway._web.calendar_scene import Marks, booking_rows, deadline_rows, job_label, marks_of
from giveway._web.over_time.teams import teams_now

# These stand in the map for a device that has no job.
FREE = -1
CLOSED = -2

_WAITING_IN_A_SCENE = 100
_WAITING_IN_THE_OVERVIEW = 5
_LONGEST_QUEUE_ORDERED = 2000
"""To put a longer queue in order would hold up the first view, and the scheduler."""


def build_overview(monitoring: Monitoring) -> Report:
    """This has the first waiting jobs, unless the engine has very many."""
    engine = monitoring.engine
    most_waiting = _WAITING_IN_THE_OVERVIEW
    if engine.count_waiting() > _LONGEST_QUEUE_ORDERED:
        most_waiting = 0
    return _fleet(monitoring, most_waiting) | {"teams": teams_now(engine)["teams"]}


def build_scene(monitoring: Monitoring) -> Report:
    """No page reads this, but version 0.1.0 offered it."""
    return _fleet(monitoring, _WAITING_IN_A_SCENE) | {"teams": team_reports(monitoring.engine)}


def _fleet(monitoring: Monitoring, most_waiting: int) -> Report:
    engine = monitoring.engine
    now = monitoring.clock.now()
    uses = monitoring.utilisation
    running = [view for view in engine.jobs() if view.phase in ALLOCATED and view.gpus]
    measured = [view for view in running if view.job.id in uses]
    waiting, queue = _queue(monitoring, now, most_waiting)
    date_ahead = monitoring.clock.date_ahead()
    calendar = calendar_reports(engine, date_ahead, now)
    return {
        "title": monitoring.driver_info.title,
        "now": now,
        "date": now + date_ahead,
        "problems": monitoring.driver_info.problems(),
        "tiers": [tier.name for tier in engine.policy.tiers],
        "gpus": in_gpus(engine.capacity.get(ALL_MODELS, 0)),
        "held": in_gpus(sum(view.gpus for view in running)),
        "measured": in_gpus(sum(view.gpus for view in measured)),
        "used": in_gpus(round(sum(view.gpus * uses[view.job.id] for view in measured) / 100)),
        "idle": in_gpus(sum(view.gpus for view in running if view.idle)),
        "nodes": _map_of_nodes(engine, running, marks_of(calendar, now + date_ahead)),
        "jobs": [_running_job(monitoring, view, uses.get(view.job.id), now) for view in running],
        "waiting": waiting,
        "queue": queue,
        "calendar": booking_rows(monitoring, calendar),
        "deadlines": deadline_rows(monitoring, now, date_ahead),
    }


def _queue(monitoring: Monitoring, now: float, most: int) -> tuple[int, list[Report]]:
    """Return how many jobs wait, and the first of them."""
    if other := monitoring.driver_info.other_queue():
        rows = [
            job._asdict() | {"id": job.name.partition(" ")[0], "gpus": in_gpus(job.gpus)}
            for job in other.first[:most]
        ]
        return sum(group.jobs for group in other.groups), rows
    queue = monitoring.engine.queue_order(everyone=True, most=most) if most else []
    first = filter(None, map(monitoring.engine.job, queue))
    waiting = monitoring.engine.count_waiting()
    return waiting, [_waiting_job(monitoring, view, now) for view in first]


def _map_of_nodes(engine: Engine, running: list[JobView], marks: Marks) -> list[list[object]]:
    """Return each node's name, GPU model, cells and marks.

    A cell is one device. It is a list of indexes into `running`, or FREE, or CLOSED. The marks
    give a booking's index by that of the cell.
    """
    jobs_on_device: dict[tuple[str, int], list[int]] = {}
    for job_index, view in enumerate(running):
        for binding in view.placement:
            for device_index in binding.devices:
                jobs_on_device.setdefault((binding.node, device_index), []).append(job_index)

    nodes: list[list[object]] = []
    # Shorter names come first, so that node-9 is before node-10.
    for node in sorted(engine.nodes(), key=lambda node: (len(node.name), node.name)):
        cells: list[object] = []
        marked = {}
        for index, device in enumerate(node.devices):
            if device.slice.size:
                if (node.name, index) in marks:
                    marked[len(cells)] = marks[node.name, index]
                empty = FREE if device.state is DeviceState.OPEN else CLOSED
                cells.append(jobs_on_device.get((node.name, index), empty))
        if cells:
            models = dict.fromkeys(device.model for device in node.devices if device.slice.size)
            nodes.append([node.name, " or ".join(filter(None, models)), cells, marked])
    return nodes


def _job(monitoring: Monitoring, view: JobView) -> Report:
    job = view.job
    return {
        "id": job.id,
        "name": job_label(monitoring, job.id),
        "team": job.team,
        "user": job.user,
        "tier": EXTERNAL if view.external and view.phase is not Phase.STOPPING else view.tier,
        "gpus": in_gpus(view.gpus),
    }


def _waiting_job(monitoring: Monitoring, view: JobView, now: float) -> Report:
    return _job(monitoring, view) | {
        "since": view.waiting_since,
        "reason": view.reason.describe(now),
    }


def _running_job(monitoring: Monitoring, view: JobView, use: float | None, now: float) -> Report:
    is_stopping = view.phase is not Phase.RUNNING
    note = monitoring.driver_info.why_not_started(view.job.id) or view.quota_class
    return _job(monitoring, view) | {
        "use": None if use is None else round(use),
        "note": view.reason.describe(now) if is_stopping else note,
        "idle": monitoring.job_source.idleness_of(view),
    }
