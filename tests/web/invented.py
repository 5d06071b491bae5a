"""An invented fleet with a week behind it, served by the real engine, ledger and dashboard.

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
from giveway._service.monitoring import DriverInfo, Monitoring
from giveway._store.ledger.rows import Batch, DecisionRow, Ending, Run, UsageInterval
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


def policy_for(gpus):
    teams = {name: {"guarantee": round(gpus * part / 8) * 8} for name, (part, _) in TEAMS.items()}
    teams["research"]["budget"] = {"gpu_hours": gpus * 150}
    reclaim = {"experiment": {"reclaim_idle": True}}
    return parse_policy(json.dumps({"teams": teams, "tiers": reclaim, "prices": {"H100": 2.9}}))


def jobs_for(gpus, now, chance):
    for team, (_, part) in TEAMS.items():
        left = gpus * part
        while left > 0:
            size = chance.choice([1, 1, 2, 4, 4, 8, 8] if team != "fraud" else [4, 8])
            tier = {"fraud": "critical", "research": "experiment"}.get(team, "standard")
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
            )


def past_week(gpus, now, chance):
    batch = Batch("invented", 0)
    for quarter in range(7 * 96):
        since = now // 900 * 900 - quarter * 900
        wave = 0.9 + 0.08 * math.sin(quarter / 96 * math.tau + 1.2)
        for team, (_, part) in TEAMS.items():
            held = round(gpus * part / 1.1 * wave * chance.uniform(0.95, 1.02)) * 1000
            run = Run(
                key=f"{team}{quarter}",
                job="",
                kin=f"{team}{quarter}",
                team=team,
                user=team,
                tier="standard",
                gpus={MODEL: held},
                node="",
                attempt=1,
                checkpoint="",
                submitted_at=since,
                waited=40,
                started_at=since,
            )
            until = min(since + 900, now)
            busy = (until - since) * chance.uniform(0.66, 0.8)
            redone = 20.0 if team == "research" else 0.0
            batch.intervals.append(
                UsageInterval(
                    run, since, until, 0, until - since, busy, Ending("exited", "", redone)
                )
            )
        if quarter % 7 == 3:
            job = f"research/sweep-{chance.randrange(16**5):05x}"
            preemptor = f"fraud/train-{chance.randrange(16**5):05x}"
            reason = Preempted(preemptor, PreemptionReason.PROTECTED)
            if quarter % 21 == 10:
                job = job.replace("sweep", "notebook")
                reason = Reclaimed(2.5 * HOUR)
                small = replace(run, key=job, kin=job, gpus={MODEL: gpus // 64 * 1000})
                batch.intervals.append(
                    UsageInterval(
                        small, since, since, ending=Ending("reclaimed", "", idle=reason.idle_for)
                    )
                )
            batch.decisions.append(
                DecisionRow(since, job, "research", "notice", reason.kind, reason.describe(since))
            )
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
    await monitoring.ledger_writer.ask(lambda ledger: write(ledger, past_week(gpus, now, chance)))
    async with sinks.dashboard(monitoring, "invented") as address:
        print(f"{address}/?token=invented", flush=True)
        await monitoring.run()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), sys.argv[2]))
