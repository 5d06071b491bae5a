"""Crowded stories, each made from a seed. The same seed always gives the same events.

They are larger than the state machine's, so that a search for victims has nodes to choose among.
"""

import random

from msgspec.structs import replace

from giveway._model import events
from giveway._model.checkpoints import NoticeOutcome
from giveway._model.resources import ALL_MODELS, WHOLE, Device, DeviceState, Topology
from giveway._policy.schema import CalendarEntry, Repeat
from tests.engine.claims import random_claims, random_node
from tests.engine.constraints import constraints, in_zone, pods_of
from tests.engine.devices import GIB, isolated, memory, mig_slices

TEAMS = ["x", "y", "z", "w", "dept", "stranger"]
TIERS = ["standard", "standard", "standard", "experiment", "experiment", "experiment", "critical"]
SPANS = [1, 29, 120, 301, 700, 1800, 3600]
STEPS = 60
OLD_RULES = {
    "patience": 3600,
    "head_start": 0,
    "victim_order": "borrowers-first",
    "guarantee_order": "oldest-first",
    "overdue": "before-fair-share",
}
"""The keys of `preemption` that bring back the rules of the first release."""

PARTITIONED = [
    Device("A", memory=80 * GIB),
    *mig_slices("1g.10gb", "1g.10gb", "3g.40gb", model="A"),
]
UNUSUAL_TRAITS = [
    {"share": 0.4},
    {"share": 0.5},
    {"apart": False},
    {"device_request": memory(30 * GIB)},
    {"device_request": isolated(5 * GIB)},
    {"topology": Topology("zone")},
    {"topology": Topology(preferred=("zone",)), "apart": False},
    {"replica_of": "gang"},
    {"max_devices": 3, "gpus": 1, "tasks": 1, "share": 0.4, "time_limit": 900},
    *[
        {"max_devices": 4, "gpus": least, "tasks": 1, "checkpoint": "on-notice"}
        for least in (1, 1, 2)
    ],
    {"interactive": True},
    {"serving": True},
    {"exits": False},
    {"time_limit": 900},
    {"grace": 500},
    {"may_preempt": False},
    {"preemptible": False},
    {"disruption_budgets": (("b", 1),)},
    {"extended": (("nic", 1),)},
    {"constraints": constraints("x")},
    {"constraints": constraints("x", zone="p")},
    {"constraints": constraints("x", apart=[pods_of("x")]), "apart": False},
    {"constraints": constraints("y", apart=[pods_of("x", "zone")])},
    {"constraints": constraints("y", affinity=[pods_of("x")])},
    {"constraints": constraints("y", affinity=[pods_of("y", "zone")]), "apart": False},
    {"constraints": constraints("x", spread=pods_of("x")), "apart": False},
]

NOT_WITH_CLAIMS = ("share", "device_request", "max_devices")

GATED_TRAITS = [
    {"array": 3},
    {"array": 6, "at_once": 2},
    {"array": 4, "at_once": 1, "retries": 1, "exit_codes": [1], "duration": 900},
    {"array": 3, "begin": 700},
    {"begin": 120},
    {"begin": 4000},
    {"retries": 2, "exit_codes": [1], "duration": 900},
    {"retries": 1, "exit_codes": [1, 1], "duration": 120},
    {"requeue_at_limit": True, "time_limit": 900, "duration": 2000, "checkpoint": "on-notice"},
]
DEADLINE_TRAITS = [
    {"time_limit": 900, "due_in": 600},
    {"time_limit": 900, "due_in": 3000},
    {"time_limit": 5000, "due_in": 40_000},
    {"time_limit": 900, "due_in": 2000, "escalate_to": "critical"},
    {"time_limit": 5000, "due_in": 9000, "escalate_to": "standard"},
    {"time_limit": 900, "due_in": 1500, "escalate_to": "critical", "array": 4},
]
TEAM_LIMITS = [{}, {}, {"cpu_limit": 6}, {"cpu_limit": 11}, {"memory_limit": "6M"}]
USER_LIMITS = [
    {},
    {"limit": 4},
    {"limit": 8, "job_limit": 4},
    {"limit": {"A": 4}},
    {"job_limit": 2},
    {"cpu_limit": 10, "memory_limit": "10M"},
]


def play(cluster, seed, *, gates=False, limits=False, calendar=False, claims=False, **preemption):
    """Build a fleet in the empty `cluster`, crowd it with jobs, and run until all is quiet."""
    chance = random.Random(seed)
    for _ in range(chance.randint(3, 7)):
        if claims:
            cluster.set_node(random_node(f"n{len(cluster.nodes)}", chance))
        else:
            cluster.add_nodes(1, **_node(chance))
    cluster.policy(teams=_teams(chance), preemption=_timing(chance) | preemption)
    actions = [_submit] * 9 + [_wait] * 6 + [_finish] * 2 + [_save, _change_a_job, _disturb]
    if limits:
        _set_limits(cluster, chance)
        actions += [_set_limits] + [_submit_with_memory] * 3
    if claims:
        actions += [_submit_with_claims] * 14
    if gates:
        actions += [_submit_gated] * 8 + [_act_on_a_gate] * 6
    if calendar:
        actions += (
            [reserve_at_random] * 3 + [_submit_with_deadline] * 5 + [_upset_the_calendar, _wait]
        )
    for _ in range(STEPS):
        chance.choice(actions)(cluster, chance)
    cluster.settle()


def _node(chance):
    return {
        "gpus": chance.choice([2, 4, 4, 4, 4, 8, 8, PARTITIONED]),
        "gpu_memory": 80 * GIB,
        "model": chance.choice(["A", "A", "A", "B"]),
        "cpus": chance.choice([None, None, 12]),
        "extended": chance.choice([(), (("nic", 2),)]),
        "labels": in_zone(chance.choice("pq")),
    }


def _teams(chance):
    teams = {}
    for name in ["dept", *"xyzw"]:
        teams[name] = {
            **chance.choice([{}, {"guarantee": 4}, {"guarantee": 8}, {"guarantee": {"A": 4}}]),
            **chance.choice([{}, {}, {"weight": 0.5}, {"weight": 3}]),
            **chance.choice([{"protected": 4}, {"protected": 2}, {}]),
            **chance.choice([{}] * 8 + [{"limit": 8}, {"limit": {"A": 4}}, {"lending_limit": 2}]),
        }
        if name != "dept" and chance.random() < 0.3:
            teams[name]["parent"] = "dept"
    return teams


def _timing(chance):
    return {
        **chance.choice([{}, {}, {"min_runtime": 0}]),
        **chance.choice([{}, {"patience": 600}, {"patience": 0}]),
        **chance.choice([{}, {"max_overtake": 600}]),
    }


def _traits(chance):
    traits = {
        "team": chance.choice(TEAMS),
        "gpus": chance.choice([1, 1, 1, 1, 2, 2, 3, 4, 4, 0]),
        "tasks": chance.choice([1] * 6 + [2, 3]),
        "tier": chance.choice(TIERS),
        "checkpoint": chance.choice(["on-notice", "on-notice", "10m", "never"]),
        "user": chance.choice("uv"),
        "models": chance.choice([(), (), (), ["A"]]),
        "duration": chance.choice([None, 900, 4000, 20_000]),
        "cpus": chance.choice([0, 0, 1, 5]),
    }
    if chance.random() < 0.3:
        traits |= chance.choice(UNUSUAL_TRAITS)
    return traits


def _submit(cluster, chance):
    traits = _traits(chance)
    for _ in range(chance.choice([1, 1, 2, 3])):
        cluster.submit(**traits)


def _submit_with_claims(cluster, chance):
    claims = random_claims(chance)
    gpus = claims.gpu_count or chance.choice([0, 1])
    traits = _traits(chance) | {"gpus": gpus, "claims": claims, "apart": chance.random() < 0.5}
    traits = {key: value for key, value in traits.items() if key not in NOT_WITH_CLAIMS}
    for _ in range(chance.choice([1, 1, 2, 3])):
        cluster.submit(**traits)


def _set_limits(cluster, chance):
    teams = {name: rules | chance.choice(TEAM_LIMITS) for name, rules in _teams(chance).items()}
    users = {"u": chance.choice(USER_LIMITS)}
    cluster.policy(teams=teams, users=users, user_defaults=chance.choice(USER_LIMITS))


def _submit_with_memory(cluster, chance):
    cluster.submit(**_traits(chance), memory=chance.choice([1, 5]))


def reserve_at_random(cluster, chance):
    nodes = sorted(cluster.nodes)
    where = chance.choice(
        [
            {"gpus": chance.choice([1, 2, 4, 6])},
            {"gpus": {"A": 2}},
            {"gpus": 2, "nodes": nodes[:2]},
            {"nodes": [chance.choice(nodes)]},
            {"nodes": [chance.choice(nodes)], "cards": [0, 1]},
        ]
    )
    team = chance.choice([None, "x", "x", "y", "dept"])
    entry = CalendarEntry(
        team=team,
        gpus={model: count * WHOLE for model, count in _by_model(where.get("gpus")).items()},
        nodes=tuple(where.get("nodes", ())),
        cards=tuple(where.get("cards", ())),
        start=cluster.now + cluster.date_ahead + chance.choice([0, 60, 700, 2000, 9000]),
        duration=chance.choice([300, 3000, 20_000]),
        **chance.choice([{}] * 4 + [{"lend": False}, {"lead_time": 1000}]),
    )
    if chance.random() < 0.2:
        entry = replace(entry, repeat=Repeat.DAILY, until=entry.start + 100_000)
    # As drains, entries may clash, which the engine has to bear.
    cluster.drain(**cluster.drains | {chance.choice("pqr"): entry})


def _by_model(gpus):
    return {ALL_MODELS: gpus} if isinstance(gpus, int) else gpus or {}


def _submit_with_deadline(cluster, chance):
    traits = _traits(chance) | chance.choice(DEADLINE_TRAITS)
    for _ in range(chance.choice([1, 1, 2])):
        cluster.submit(**traits)


def _upset_the_calendar(cluster, chance):
    if chance.random() < 0.5:
        cluster.set_date(chance.choice([-4000, 0, 0.3, 1500]))
    else:
        cluster.drain(**dict(list(cluster.drains.items())[1:]))


def _submit_gated(cluster, chance):
    traits = _traits(chance) | chance.choice([{}, *GATED_TRAITS])
    if chance.random() < 0.5 and (awaited := awaitable(cluster)):
        traits[chance.choice(["after", "after_any"])] = chance.sample(awaited, min(2, len(awaited)))
    cluster.submit(**traits)


def awaitable(cluster):
    """The ids of the jobs that have not ended, and of each sweep's last task if it is uncreated."""
    jobs = [job for job in cluster.jobs.values() if job.view and not job.view.external]
    sweeps = [job for job in jobs if job.sweep and job.sweep.uncreated]
    return [job.id for job in jobs] + [f"{job.id}.{max(job.sweep.uncreated)}" for job in sweeps]


GATE_ACTIONS = ["hold", "release", "release", "requeue", "fail", "drop a task"]


def act_on_a_gate(cluster, job, what):
    if what == "release":
        for held in [each for each in cluster.jobs.values() if each.gate and each.view][:3]:
            cluster.release(held)
    elif job.view.external:
        return
    elif what == "hold":
        cluster.hold(job)
    elif what == "requeue":
        cluster.requeue(job)
    elif what == "fail" and job.placement:
        cluster.finish(job, exit_code=1)
    elif job.sweep and (uncreated := job.sweep.uncreated):
        job.sweep = job.sweep._replace(
            uncreated=uncreated.without(max(uncreated)), has_failures=True
        )
        cluster.send(events.SweepChanged(job.id, job.sweep))


def _act_on_a_gate(cluster, chance):
    for job in _some_job(cluster, chance, placed=False):
        act_on_a_gate(cluster, job, chance.choice(GATE_ACTIONS))


def _wait(cluster, chance):
    cluster.advance(chance.choice(SPANS))


def _some_job(cluster, chance, *, placed):
    """A list of one job, or of none."""
    jobs = [job for job in cluster.jobs.values() if job.view and (job.placement or not placed)]
    return [chance.choice(jobs)] if jobs else []


def _finish(cluster, chance):
    for job in _some_job(cluster, chance, placed=True):
        cluster.finish(job)


def _save(cluster, chance):
    for job in _some_job(cluster, chance, placed=True):
        took, outcome = chance.choice([None, 1, 200, 5000]), chance.choice(list(NoticeOutcome))
        cluster.report_saves(job, took=took, at_notice=outcome)
        cluster.advance(chance.choice(SPANS))
        cluster.send(events.Saved(job.id, cluster.now, job.interrupted))


def _change_a_job(cluster, chance):
    for job in _some_job(cluster, chance, placed=False):
        if chance.random() < 0.5:
            cluster.update(job, chance.choice(TIERS))
        else:
            cluster.cancel(job)


def _disturb(cluster, chance):
    node, device = chance.choice(sorted(cluster.nodes)), chance.randint(0, 1)
    what = chance.choice([*DeviceState, "external job", "policy", "budget", "node leaves"])
    if what == "policy":
        cluster.policy(teams=_teams(chance))
    elif what == "budget":
        cluster.send(events.DisruptionBudgetChanged("b", chance.randint(0, 2)))
    elif what == "node leaves":
        if len(cluster.nodes) > 1:
            cluster.remove_node(node)
    elif what == "external job":
        cluster.external(chance.choice(TEAMS), node, [device])
    else:
        cluster.set_cards(node, {device}, what)
