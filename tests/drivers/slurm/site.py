"""This module runs the server's parts in this process, on a stand-in for Slurm's commands."""

import asyncio
import contextlib
import functools
import time

from giveway._cli.options.sinks import sinks_of
from giveway._drivers.slurm.rights import Rights
from giveway._drivers.slurm.server import Options, Server
from giveway._model.events import Measured
from giveway._protocol.home import Home
from giveway._slurm.config import Config
from giveway._slurm.jobs import JOB_FIELDS, job_from
from giveway._slurm.nodes import node_from
from giveway._slurm.runs import Run
from giveway._store.ledger import reading
from giveway._store.ledger.connection import Ledger

CONFIG = Config(
    "ClusterName = test\nAccountingStorageType = accounting_storage/slurmdbd\n"
    "AccountingStorageTRES = cpu,gres/gpu\n"
)


class FakeSlurm:
    """This has Cluster's methods. It keeps each command that would change something."""

    def __init__(self):
        self.commands = self
        self.by_id = {}
        self.accounts = []
        self.changes = []
        self.error = None
        self.of_slurmdbd = ""
        self.sizes = {"n1": 4, "n2": 4}

    def add(self, job_id, state="RUNNING", gpus=1, **fields):
        began = str(int(time.time()) - 100_000)
        cells = dict.fromkeys(JOB_FIELDS, "") | {
            "JobArrayID": job_id, "UserName": "ann", "Account": "vision", "Partition": "gpu",
            "QOS": "standard", "State": state, "PriorityLong": "1", "SubmitTime": began,
            "EligibleTime": began, "StartTime": began, "BatchFlag": "1", "Requeue": "1",
            "NodeList": "n1" * (state != "PENDING"), "tres-alloc": f"node=1,gres/gpu={gpus}",
        }  # fmt: skip
        self.by_id[job_id] = job_from(list(cells.values()))._replace(**fields)
        return self.by_id[job_id]

    def change(self, job_id, **fields):
        self.by_id[job_id] = self.by_id[job_id]._replace(**fields)

    def account_for(self, job, state, end):
        shared = {name: getattr(job, name, 0) for name in Run._fields}
        self.accounts.append(Run(**shared | {"state": state, "end": end}))

    def requeue(self, job_id, state="PENDING"):
        job = self.by_id[job_id]
        self.account_for(job, "REQUEUED", time.time())
        later = {"submit": job.submit + 9, "start": job.start + 9, "restarts": job.restarts + 1}
        self.change(job_id, state=state, **later)

    def jobs(self, ids=()):
        if self.error:
            raise self.error
        return [job for job in self.by_id.values() if not ids or job.id in ids]

    def nodes(self):
        return [
            node_from([name, "gpu", "mixed", "8", "1", "0", f"gpu:a100:{gpus}", "", "", "", ""])
            for name, gpus in self.sizes.items()
        ]

    def reservations(self):
        return []

    def config(self):
        return CONFIG

    def config_of_slurmdbd(self):
        if isinstance(self.of_slurmdbd, Exception):
            raise self.of_slurmdbd
        return Config(self.of_slurmdbd)

    def ended_runs(self, since, until):
        return [run for run in self.accounts if since <= run.end <= until]

    def run(self, *words):
        if words[:2] == ("scontrol", "show"):
            return ""
        self.changes.append(words)
        if words[1] == "update":
            self.change(words[2].partition("=")[2], comment=words[3].partition("=")[2])
        elif words[1] == "requeue":
            self.requeue(words[-1])
        elif len(words) == 2:
            self.change(words[1], state="CANCELLED", end=time.time())
        return ""

    def stops(self):
        """Return the commands that signal steps, requeue or cancel."""
        others = ("update", "notify", "--batch")
        return [" ".join(words) for words in self.changes if words[1] not in others]


class Served:
    """This is one running server, which polls only when a test says so."""

    def __init__(self, server):
        self.server = server
        self.driver = server.driver
        self.monitoring = server.monitoring
        self.poll = server.poller.poll

    def measure(self, job_id, peak=0):
        now = time.time()
        self.driver.loop.step([Measured(job_id, now - 8000, now, peak)])

    async def has_acted(self):
        await asyncio.wait_for(self.server.reclaimer.has_finished(), 60)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def serving(slurm, folder, policy, *, shadow=False, interval=3600, publish=None):
    folder.mkdir(exist_ok=True)
    (folder / "policy.yaml").write_text(policy)
    sinks = sinks_of({}, folder / "ledger.db")
    options = Options(folder / "policy.yaml", shadow, interval, publish, sinks, None)
    server = Server(Home(folder), options, slurm, Rights(CONFIG, "root", True, True))
    stopping = asyncio.Event()
    running = asyncio.create_task(server.run(stopping))
    await until(lambda: running.done() or server.monitoring.ledger_writer.written_at)
    try:
        yield Served(server)
    finally:
        stopping.set()
        await running


def runs_in(address):
    with contextlib.closing(Ledger(str(address))) as ledger:
        return list(reading.runs_since(ledger, 0))
