"""The fleet as the dashboard draws it. It is made from the engine, which knows no command line."""

from giveway._engine import ALLOCATED, JobView, Phase
from giveway._model.resources import ALL_MODELS, DeviceState
from giveway._service.monitoring import EXTERNAL, Monitoring
from giveway._service.reports import Report, in_gpus, team_reports

FREE, CLOSED = -1, -2

_WAITING_SHOWN = 100


def scene_of(overseer: Monitoring) -> Report:
    """Each device is the number of its job in `jobs`, a list of such, FREE or CLOSED."""
    engine, now, uses = overseer.engine, overseer.clock.now(), overseer.utilisation
    holders = [view for view in engine.jobs() if view.phase in ALLOCATED and view.gpus]
    tenants: dict[tuple[str, int], list[int]] = {}
    for number, view in enumerate(holders):
        for spot in view.placement:
            for card in spot.devices:
                tenants.setdefault((spot.node, card), []).append(number)
    nodes = []
    for node in sorted(engine.nodes(), key=lambda node: (len(node.name), node.name)):
        cells = [
            tenants.get((node.name, number)) or (FREE if card.state is DeviceState.OPEN else CLOSED)
            for number, card in enumerate(node.devices)
            if card.slice.size
        ]
        if cells:
            nodes.append([node.name, node.devices[0].model, cells])
    line = engine.queue_order(everyone=True)
    waiting = filter(None, map(engine.job, line[:_WAITING_SHOWN]))
    measured = [(view.gpus, uses[view.job.id]) for view in holders if view.job.id in uses]
    return {
        "title": overseer.driver_info.title,
        "now": now,
        "problems": overseer.driver_info.problems(),
        "tiers": [tier.name for tier in engine.policy.tiers],
        "gpus": in_gpus(engine.capacity.get(ALL_MODELS, 0)),
        "held": in_gpus(sum(view.gpus for view in holders)),
        "measured": in_gpus(sum(gpus for gpus, _ in measured)),
        "used": in_gpus(round(sum(gpus * use for gpus, use in measured) / 100)),
        "idle": in_gpus(sum(view.gpus for view in holders if view.idle)),
        "nodes": nodes,
        "jobs": [_holder(overseer, view, uses.get(view.job.id), now) for view in holders],
        "waiting": len(line),
        "queue": [
            _job(overseer, view)
            | {"since": view.waiting_since, "reason": view.reason.describe(now)}
            for view in waiting
        ],
        "teams": team_reports(engine),
    }


def _job(overseer: Monitoring, view: JobView) -> Report:
    job, name = view.job, overseer.driver_info.job_name(view.job.id)
    return {
        "name": f"{job.id} {name}" if name else job.id,
        "team": job.team,
        "user": job.user,
        "tier": EXTERNAL if view.external and view.phase is not Phase.STOPPING else view.tier,
        "gpus": in_gpus(view.gpus),
    }


def _holder(overseer: Monitoring, view: JobView, use: float | None, now: float) -> Report:
    stopping = view.phase is not Phase.RUNNING
    return _job(overseer, view) | {
        "use": None if use is None else round(use),
        "note": view.reason.describe(now) if stopping else view.quota_class,
        "idle": view.idle and view.idle.describe(now),
    }
