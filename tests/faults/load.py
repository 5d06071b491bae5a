"""This module submits a seeded mix of jobs, and checks what must hold once they have ended."""

import contextlib
import itertools
import random
import sqlite3
import time
from collections import Counter

import pytest

from giveway._protocol.client import NoServer, ask
from giveway._protocol.errors import UserError
from tests.support import eventually

GPUS = 4
POLICY = "preemption: {grace: 0.2s, min_runtime: 0, save_time: 0, restart_time: 0, patience: 0}\n"

# The locks are the kernel's, and pass to every child, so they are held until the last has gone.
# While a card has failed, jobs get UUIDs. The stand-in's start with the card's index plus one.
_SCRIPT = """
exec 3> job-$NUMBER; flock -n 3 || echo "job $NUMBER ran twice at once" >> faults
cards=
for card in $(echo $CUDA_VISIBLE_DEVICES | tr , ' '); do
    case $card in GPU-*) card=$(expr substr $card 5 3 - 1) ;; esac
    cards=$cards${{cards:+,}}$card
    eval "exec $((4 + card))> card-$card"
    flock -n $LOCK $((4 + card)) || echo "job $NUMBER got card $card, which was taken" >> faults
done
echo "$NUMBER $GIVEWAY_ATTEMPT $cards" >> starts
{behaviour}
sleep $SECONDS_OF_WORK; echo some output; exit $((NUMBER % 100))
"""
BEHAVIOURS = {
    "plain": "",
    "saves": "trap 'touch $GIVEWAY_SAVED_FILE; exit 0' TERM",
    "deaf": "trap '' TERM INT HUP",
    "forks away": "(env -i setsid sleep 1000 &)",
    "deaf, and forks away": "trap '' TERM INT HUP; (env -i setsid sh -c 'sleep 1000 &' &)",
}
# A deaf child holds its cards for the 3 s until SIGKILL, so the usual mix has none.
_USUAL = ["plain", "plain", "saves", "deaf", "forks away"]
_SIZES = [{"gpus": 1}] * 5 + [{"gpus": 2}, {"gpus": 3}, {"gpu_share": 500}, {"gpu_share": 250}]
_MOST_LIVE = 10


class Load:
    """A Load submits jobs that each record their start, and notice if their GPUs are taken."""

    def __init__(self, machine, seed):
        self.machine = machine
        self.accepted = {}
        """The number and the seconds of work of each job that was accepted, by its id."""
        self.refusals = []
        self._chance = random.Random(seed)
        self._cancelled = set()
        self._numbers = itertools.count()
        self._began = time.monotonic()

    def ask(self, operation, **arguments):
        def answer():
            with contextlib.suppress(NoServer):
                return ask(self.machine.home, operation, **arguments)

        return eventually(answer, lambda: self.machine.log()[-2000:])

    def submit(self, behaviour=None, seconds=None, **more):
        """Return the job's id, or None if it is refused. What is not given is drawn by chance."""
        chance = self._chance
        number = next(self._numbers)
        behaviour = behaviour or chance.choice(_USUAL)
        size = chance.choice(_SIZES)
        if "gpus" in more:
            size = {}
        seconds = seconds or chance.choice([0.01, 0.05, 0.1, 0.4])
        lock = "-s" if "gpu_share" in size else "-x"
        request = size | {
            "token": str(number),
            "command": ["sh", "-c", _SCRIPT.format(behaviour=BEHAVIOURS[behaviour])],
            "folder": str(self.machine.work),
            "environment": {"NUMBER": str(number), "LOCK": lock, "SECONDS_OF_WORK": str(seconds)},
            "tier": chance.choice(["critical", "standard", "standard", "experiment"]),
            "checkpoint": "on-notice" if behaviour in ("saves", "deaf") else "never",
        }
        try:
            job = self.ask("submit", **request | more)["job"]
        except UserError as refusal:
            self.refusals.append(str(refusal))
            return None
        self.accepted[job["id"]] = (number, seconds)
        return job["id"]

    def live(self):
        return [job for job in self.ask("status")["jobs"] if job["ended_at"] is None]

    def step(self, sparing):
        live = [job for job in self.live() if job["id"] not in sparing]
        if live and self._chance.random() < 0.05:
            self.cancel(self._chance.choice(live)["id"])
        elif len(live) < _MOST_LIVE:
            self.submit()
        else:
            time.sleep(0.05)

    def cancel(self, job_id):
        self._cancelled.add(job_id)
        self.ask("cancel", job=job_id)

    def add(self, count):
        for _ in range(count):
            self.submit()

    def starts(self):
        """Return the job's number, the attempt and the cards of each start."""
        path = self.machine.work / "starts"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def check(self, server_died=False):
        """No job was lost or run twice, no card was given twice, and the ledger adds up."""
        eventually(lambda: not self.live(), self.live)
        jobs = self.ask("status", all=True)["jobs"]
        assert [job["id"] for job in jobs] == list(self.accepted)
        faults = self.machine.work / "faults"
        assert not faults.exists(), faults.read_text()
        starts = Counter((int(number), int(attempt)) for number, attempt, _ in self.starts())
        assert set(starts.values()) == {1}
        assert {number for number, _ in starts} <= {number for number, _ in self.accepted.values()}
        worked = 0
        for job in jobs:
            number, seconds = self.accepted[job["id"]]
            if job["state"] == "cancelled":
                assert job["id"] in self._cancelled
            else:
                assert job["exit_code"] == number % 100, job
                assert (number, job["attempts"]) in starts
                assert job["attempts"] == 1 + job["preemptions"], job
                worked += job["gpus"] * seconds
        self._check_the_ledger(jobs, worked, server_died)
        return jobs

    def _check_the_ledger(self, jobs, worked, server_died):
        runs = [(job, run) for job in jobs for run in self.ask("why", job=job["id"])["runs"]]
        held = sum(job["gpus"] * (run["ended_at"] - run["started_at"]) for job, run in runs)
        assert worked <= held <= GPUS * (time.monotonic() - self._began)

        total = self.ask("statement", since=0, until=1e11, by=["team"])["total"]

        assert total["runs"] == len(runs)
        assert total["preemptions"] >= sum(job["preemptions"] for job in jobs) - len(
            self._cancelled
        )
        with contextlib.closing(sqlite3.connect(self.machine.home.ledger)) as ledger:
            [(counted,)] = ledger.execute("SELECT sum(held) FROM usage")
            assert not ledger.execute("SELECT * FROM runs WHERE ended_at IS NULL").fetchall()
            # A ledger counts from the start of the first server that lived to write to it.
            [(began,)] = ledger.execute("SELECT value FROM facts WHERE name LIKE 'began %'")
            [(spanned,)] = ledger.execute(
                "SELECT sum(value * max(0, counted_until - max(started_at, ?))) / 1000 "
                "FROM runs, json_each(gpus)",
                [float(began)],
            )
        assert counted == pytest.approx(spanned, abs=0.001)
        # A server that dies may have counted a run for the moment that it took to hear of its end.
        too_early = sum(
            job["gpus"] * max(0, min(run["ended_at"], float(began)) - run["started_at"])
            for job, run in runs
        )
        excess = counted - (held - too_early)
        assert -0.001 < excess < (0.05 * held if server_died else 0.001), (counted, held)
