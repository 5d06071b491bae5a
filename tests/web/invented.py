"""An invented fleet with four weeks behind it, served by the real engine, ledger and dashboard.

python -m tests.web.invented NODES FOLDER prints the link. The README's picture is of this.
"""

import asyncio
import json
import math
import random
import sys
from pathlib import Path

from msgspec.structs import replace

from giveway._cli.options.sinks import sinks_of
from giveway._engine import Engine
from giveway._model import decisions, events
from giveway._model.job import Checkpointing, Job
from giveway._model.reasons import Preempted, PreemptionReason, Reclaimed
from giveway._model.resources import Device, Node, Request, Task
from giveway._policy.load import parse_policy
from giveway._service.clock import Clock
from giveway._service.metering.fleet_meter import guarantees_of
from giveway._service.monitoring import DriverInfo, Monitoring
from giveway._store.ledger.rows import (
    Batch,
    Ending,
    FleetSpan,
    Guarantees,
    Run,
    UsageInterval,
)
from giveway._store.ledger.writing import write

HOUR = 3600
MODEL = "NVIDIA-H100-80GB-HBM3"
# Each team's part of the fleet, by guarantee and by what it asks for.
TEAMS = {
    "fraud": (0.25, 0.2),
    "search": (0.25, 0.3),
    "vision": (0.19, 0.1),
    "research": (0.19, 0.5),
}
TIERS = {"fraud": "critical", "research": "experiment"}


def policy_for(gpus):
    teams = {name: {"guarantee": round(gpus * part / 8) * 8} for name, (part, _) in TEAMS.items()}
    teams["research"]["budget"] = {"gpu_hours": gpus * 400}
    teams["search"]["parent"] = teams["vision"]["parent"] = "product"
    teams["product"] = {}
    reclaim = {"experiment": {"reclaim_idle": True}}
    return parse_policy(json.dumps({"teams": teams, "tiers": reclaim, "prices": {"H100": 2.9}}))


def jobs_for(gpus, now, chance):
    for team, (_, part) in TEAMS.items():
        left = gpus * part
        while left > 0:
            size = chance.choice([1, 1, 2, 4, 4, 8, 8] if team != "fraud" else [4, 8])
            tier = TIERS.get(team, "standard")
            notebooks = ["notebook"] * 3 if size == 1 else []
            word = chance.choice([*notebooks, "sweep", "finetune", "train"])
            left -= size
            yield Job(
                id=f"{team}/{word}-{chance.randrange(16**5):05x}",
                team=team,
                user=team,
                tier=tier,
                request=Request((Task(size),)),
                submitted_at=now - chance.uniform(0.05, 0.9) * HOUR,
                checkpointing=Checkpointing(on_notice=True),
                time_limit=(4 + len(word) * size % 9) * HOUR,
            )


def past_weeks(policy, gpus, now, chance):
    """Use rises from 60% of the fleet to 85%. In the first week, one team's is not measured."""
    began = now - 28 * 24 * HOUR
    batch = Batch("invented", 0, fleet=FleetSpan(began, now, gpus * 1000))
    batch.guarantees = Guarantees(began, guarantees_of(policy))
    # Runs last a quarter of an hour in the last day, and four hours before that.
    quarters = [*range(96), *range(111, 28 * 96, 16)]
    for quarter in quarters:
        since = now // 900 * 900 - quarter * 900
        rise = min(max((21 - quarter / 96) / 14, 0), 1)
        wave = 0.6 + 0.25 * rise + 0.06 * math.sin(quarter / 96 * math.tau + 1.2)
        for team, (guarantee, part) in TEAMS.items():
            held = round(gpus * part / 1.1 * wave * chance.uniform(0.97, 1.03)) * 1000
            run = Run(
                key=f"{team}{quarter}",
                job=f"{team}/earlier-{quarter}",
                kin=f"{team}{quarter}",
                team=team,
                user=team,
                tier=TIERS.get(team, "standard"),
                gpus={MODEL: held},
                node="",
                attempt=1,
                checkpoint="",
                submitted_at=since,
                waited=40,
                started_at=since,
            )
            until = min(since + (900 if quarter < 96 else 4 * HOUR), now)
            measured = 0 if team == "vision" and not rise else until - since
            busy = measured * chance.uniform(0.66, 0.8)
            borrowed = (until - since) * max(0, 1 - gpus * guarantee * 1000 / max(held, 1))
            redone = 20.0 if team == "research" else 0.0
            batch.intervals.append(
                UsageInterval(
                    run, since, until, borrowed, measured, busy, Ending("exited", "", redone)
                )
            )
        if quarter % 7 == 3:
            job = f"research/sweep-{chance.randrange(16**5):05x}"
            preemptor = f"fraud/train-{chance.randrange(16**5):05x}"
            reason, idle = Preempted(preemptor, PreemptionReason.PROTECTED), 0
            if quarter % 21 == 10:
                job = job.replace("sweep", "notebook")
                reason, idle = Reclaimed(2.5 * HOUR), 2.5 * HOUR
            small = replace(run, key=job, job=job, kin=job, gpus={MODEL: gpus // 64 * 1000})
            ending = Ending(reason.kind, reason.describe(since), idle=idle)
            batch.intervals.append(UsageInterval(small, since, since, ending=ending))
    return batch


async def serve(nodes, folder):
    clock = Clock()
    chance = random.Random(4)
    gpus = nodes * 8
    now = clock.now()
    engine = Engine(policy_for(gpus))
    sinks = sinks_of({}, Path(folder, "ledger.db"))
    info = DriverInfo("an invented cluster", "", list)
    monitoring = Monitoring(
        sinks, "invented", engine, clock, lambda batch: engine.handle(now, batch), info
    )
    batch = [
        events.NodeChanged(Node(f"gpu-{n + 1:02}", (Device(MODEL),) * 8)) for n in range(nodes)
    ]
    jobs = list(jobs_for(gpus, now, chance))
    made = engine.handle(now - 3 * HOUR, [*batch, *map(events.Submitted, jobs)])
    started = [each.job_id for each in made if isinstance(each, decisions.Start)]
    uses = {
        job: 0 if "notebook" in job and chance.random() < 0.6 else chance.uniform(35, 99)
        for job in started
    }
    engine.handle(
        now, [events.Measured(job, now - 2.3 * HOUR, now, use) for job, use in uses.items()]
    )
    monitoring.set_utilisation(uses)
    past = past_weeks(engine.policy, gpus, now, chance)
    await monitoring.ledger_writer.ask(lambda ledger: write(ledger, past))
    async with sinks.dashboard(monitoring, "invented") as address:
        print(f"{address}/?token=invented", flush=True)
        await monitoring.run()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), sys.argv[2]))
