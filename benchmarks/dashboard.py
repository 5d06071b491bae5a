"""The dashboard at 8,000 GPUs and 50,000 jobs, in Chromium. Run: python -m benchmarks.dashboard

The server is the real engine, ledger and dashboard, with invented jobs. Its load is to end a job,
submit another and schedule: 20 times a second while views are timed, and then without a pause.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import operator
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from playwright.sync_api import sync_playwright

from giveway._cli.main import _set_up_process
from giveway._cli.options.sinks import sinks_of
from giveway._engine import Engine
from giveway._model import decisions, events
from giveway._model.job import Job
from giveway._model.resources import Device, Node, Request, Task
from giveway._policy.load import parse_policy
from giveway._service.clock import Clock
from giveway._service.monitoring import DriverInfo, Monitoring
from giveway._store.ledger.rows import Ending, Run

TEAMS, USERS, PAGES = 20, 400, 20
WORDS = ("train", "finetune", "eval", "ablation", "distil")
SEARCHES = ("user-17", "finetune", "team-3 eval", "4242", "ablation-77", "nothing", "e", "user-399")
STEADY_PAUSE = 0.05
SETTLING = 3
SUCCESS = Ending("exited", "it exited with code 0")
# This waits until an element with some text has been painted, and counts from the navigation.
TIME_UNTIL_SHOWN = """async ([selector, text]) => {
    do await new Promise(requestAnimationFrame);
    while (!document.querySelector(selector)?.textContent.includes(text));
    await new Promise((done) => setTimeout(done));
    return performance.now();
}"""
# This types a search, and waits until its result has been painted.
TIME_A_SEARCH = """(words) => new Promise((done) => {
    const found = document.getElementById("found");
    const began = performance.now();
    const watcher = new MutationObserver(() => {
        if (!found.textContent.includes(`for "${words}"`)) return;
        watcher.disconnect();
        requestAnimationFrame(() => setTimeout(() => done(performance.now() - began)));
    });
    watcher.observe(found, { subtree: true, childList: true, characterData: true });
    const box = document.querySelector("[name=q]");
    box.value = words;
    box.dispatchEvent(new Event("input"));
})"""
# This returns what a page says of itself, and what it has asked for in the last so many seconds.
HOW_IT_WENT = """(seconds) => {
    const made = performance.getEntriesByType("resource")
        .map((entry) => [(entry.startTime - performance.now()) / 1000 + seconds, entry.name]);
    performance.clearResourceTimings();
    const texts = ["pulse", "trouble"].map((id) => document.getElementById(id).textContent);
    return [...texts, made.filter(([at]) => at >= 0)];
}"""
# Headless Chromium never hides a tab. A page that is shown again asks for everything at once.
SET_HIDDEN = """(value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


class Fleet:
    """This is a scheduler whose queue keeps its length."""

    def __init__(self, nodes, jobs, folder):
        self.chance = random.Random(1)
        self.serials = itertools.count(1)
        self.clock = Clock()
        self.jobs, self.names, self.running = {}, {}, {}
        teams = {f"team-{n}": {"guarantee": nodes * 6 // TEAMS} for n in range(TEAMS)}
        self.engine = Engine(parse_policy(json.dumps({"teams": teams})))
        self.sinks = sinks_of({}, Path(folder, "ledger.db"))
        info = DriverInfo("an invented cluster", "", list, self.names.get)
        self.monitoring = Monitoring(
            self.sinks, "invented", self.engine, self.clock, self.step, info
        )
        fleet = [events.NodeChanged(Node(f"n{n}", (Device("H100"),) * 8)) for n in range(nodes)]
        self.step([*fleet, *(self.submission() for _ in range(jobs))])

    def submission(self):
        chance = self.chance
        user = chance.randrange(USERS)
        job = Job(
            id=str(next(self.serials)),
            team=f"team-{user % TEAMS}",
            user=f"user-{user}",
            tier="standard",
            request=Request((Task(chance.choice([1, 1, 2, 4, 8])),)),
            submitted_at=self.clock.now(),
            time_limit=chance.randrange(1, 25) * 3600,
        )
        self.jobs[job.id] = job
        self.names[job.id] = f"{chance.choice(WORDS)}-{chance.randrange(1000)}"
        return events.Submitted(job)

    def step(self, batch):
        now = self.clock.now()
        for decision in self.engine.handle(now, batch):
            job = self.jobs[decision.job_id]
            self.monitoring.record_decision(decision, job, now)
            if isinstance(decision, decisions.Start):
                self.running[job.id] = f"{job.id} {decision.attempt}"
                self.monitoring.ledger_writer.meter.began(self.run_of(job, decision, now))
            elif isinstance(decision, decisions.Finish):
                del self.jobs[job.id], self.names[job.id]

    def run_of(self, job, start, now):
        return Run(
            key=self.running[job.id],
            job=job.id,
            kin=job.id,
            name=self.names[job.id],
            team=job.team,
            user=job.user,
            tier=job.tier,
            gpus={"H100": job.request.gpus},
            node=start.placement[0].node,
            attempt=start.attempt,
            checkpoint="never",
            submitted_at=job.submitted_at,
            waited=now - job.submitted_at,
            started_at=now,
        )

    def replace_a_job(self, ending=SUCCESS):
        job_id = next(iter(self.running))
        self.monitoring.ledger_writer.meter.ended(
            self.running.pop(job_id), self.clock.now(), ending
        )
        self.step([events.RunEnded(job_id, interrupted=False), self.submission()])


async def serve(nodes, jobs, folder):
    """Each line of input sets the pause between steps, and is answered with the totals so far."""
    _set_up_process()
    fleet = Fleet(nodes, jobs, folder)
    await fleet.monitoring.ledger_writer.write(everything=True)
    steps, steps_cpu, pause = 0, 0, STEADY_PAUSE

    def answer():
        nonlocal pause
        pause = float(sys.stdin.readline())
        print(steps, time.monotonic(), steps_cpu, time.process_time(), flush=True)

    asyncio.get_running_loop().add_reader(sys.stdin, answer)
    async with (
        fleet.sinks.dashboard(fleet.monitoring, "invented") as address,
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(fleet.monitoring.run())
        print(f"{address}/?token=invented", flush=True)
        while True:
            cpu_before = time.thread_time()
            fleet.replace_a_job()
            steps_cpu += time.thread_time() - cpu_before
            steps += 1
            await asyncio.sleep(pause)


class Spell(NamedTuple):
    """This is how scheduling went for a while, with no pause between its steps."""

    rate: float
    core: float
    """The steps' CPU seconds in each second. Unlike the rate, it does not follow their cost."""
    share: float
    """The steps' share of the server's CPU time."""


def flat_out(server, seconds, begin=lambda: None):
    """Measure a spell, which includes whatever `begin` sets off."""

    def count():
        print(0, file=server.stdin, flush=True)
        return [float(each) for each in server.stdout.readline().split()]

    ends_at = time.monotonic() + seconds
    first = count()
    begin()
    time.sleep(max(0, ends_at - time.monotonic()))
    steps, took, steps_cpu, all_cpu = map(operator.sub, count(), first)
    return Spell(steps / took, steps_cpu / took, steps_cpu / all_cpu)


def opened(browser, address, awaited):
    """Return a page with nothing cached, and the milliseconds until it showed something."""
    page = browser.new_page()
    page.goto(address)
    return page, page.evaluate(TIME_UNTIL_SHOWN, [awaited, ""])


def time_the_views(browser, link, jobs):
    """The server has prepared nothing for the first view of each kind."""
    page, took = opened(browser, link, "#figures b")
    print(f"first view of the overview    {took:6.0f} ms")
    page.close()
    page, took = opened(browser, f"{link}#jobs", "#jobs td")
    print(f"first view of the list        {took:6.0f} ms")
    took = page.evaluate(TIME_UNTIL_SHOWN, ["#jobs td.start", " "])
    print(f"  with places and estimates   {took:6.0f} ms")
    searches = []
    for words in (*SEARCHES, *(f"user-{n}" for n in range(20, 32))):
        searches.append(page.evaluate(TIME_A_SEARCH, words))
        time.sleep(0.4)
    median = statistics.median(searches)
    print(
        f"search, median of {len(searches)}          {median:6.0f} ms, slowest {max(searches):.0f}"
    )
    page.close()
    page, took = opened(browser, f"{link}#job?id={jobs}", "#job-now dl")
    print(f"first view of the last job    {took:6.0f} ms")
    page.close()


def send_again(requests, pool):
    """Make the pages' requests at their times, as if their browsers were on other machines."""

    def fetch(address):
        headers = {"Authorization": "Bearer invented", "Accept-Encoding": "gzip"}
        try:
            with urllib.request.urlopen(urllib.request.Request(address, headers=headers)) as answer:
                answer.read()
        except urllib.error.HTTPError as error:
            print(f"  refused: {address.rpartition('/')[2]}: {error.read().decode()}")

    began = time.monotonic()
    sent = []
    for at, address in sorted(requests):
        time.sleep(max(0, began + at - time.monotonic()))
        sent.append(pool.submit(fetch, address))
    return len([each.result() for each in sent])


class Viewers:
    """These are the open pages. Between their spells they are hidden, and Chromium is stopped."""

    def __init__(self, browser, link):
        lists = [f"{link}#jobs?q=user-{n}" for n in range(1, PAGES + 1)]
        self.pages = [opened(browser, each, "#jobs td")[0] for each in lists]
        self.pages.append(opened(browser, link, "#figures b")[0])
        self.processes = []
        self.cpu_shares = []

    def cpu_seconds(self):
        total = 0
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    def send(self, number):
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self):
        for page in self.pages:
            page.evaluate(SET_HIDDEN, True)
        started = psutil.Process().children(recursive=True)
        self.processes = [each for each in started if "chrom" in each.name()]
        self.send(signal.SIGSTOP)

    def go_on(self):
        self.send(signal.SIGCONT)
        for page in self.pages:
            page.evaluate(SET_HIDDEN, False)

    def watch(self, server, seconds):
        """Return a spell with the pages open, and the requests that they made in it."""
        began, cpu_before = time.monotonic(), self.cpu_seconds()
        spell = flat_out(server, seconds, self.go_on)
        self.cpu_shares.append((self.cpu_seconds() - cpu_before) / (time.monotonic() - began))
        requests = []
        for page in self.pages:
            freshness, trouble, made = page.evaluate(HOW_IT_WENT, time.monotonic() - began)
            assert freshness.startswith("Live"), freshness
            if trouble:
                print(f"  a page says: {trouble}")
            requests += [(at, address) for at, address in made if at < seconds]
        self.stop()
        return spell, requests


def time_the_scheduler(browser, link, server, seconds, rounds):
    """The rate drifts, so each spell is compared with those just before and after it."""

    def alone():
        time.sleep(SETTLING)  # What the last requests set off must not slow this spell.
        return flat_out(server, seconds)

    viewers = Viewers(browser, link)
    flat_out(server, seconds)  # The first steps are slower, and Chromium is still busy starting.
    quiet, watched, asked, count = [], [], [], 0
    try:
        viewers.stop()
        quiet.append(alone())
        for _ in range(rounds):
            spell, requests = viewers.watch(server, seconds)
            watched.append(spell)
            quiet.append(alone())
            with ThreadPoolExecutor(PAGES) as pool:
                sending = pool.submit(send_again, requests, pool)
                asked.append(flat_out(server, seconds))
                count += sending.result()
            quiet.append(alone())
    finally:
        viewers.send(signal.SIGCONT)

    rates = " ".join(f"{spell.rate:.0f}" for spell in quiet)
    print(f"jobs a second in the spells of {seconds:g} s with no page: {rates}")
    measures = ("jobs a second", "its CPU time a second", "its share of the server's")
    print(f"{'scheduling loses, mean (range)':32}", *(f"{each:26}" for each in measures))
    show_losses(f"{PAGES} lists and an overview", watched, quiet[::2], quiet[1::2])
    show_losses(f"their {count} requests alone", asked, quiet[1::2], quiet[2::2])
    show_losses("no page, which is the noise", quiet[1:], quiet, quiet[2:])
    print(f"Chromium took {spread(viewers.cpu_shares)} of a core")


def show_losses(name, spells, before, after):
    losses = [
        [1 - 2 * during / (first + last) for during, first, last in zip(*three, strict=True)]
        for three in zip(spells, before, after, strict=False)
    ]
    print(f"  {name:30}", *(f"{spread(each):26}" for each in zip(*losses, strict=True)))


def spread(fractions):
    return f"{statistics.mean(fractions):.1%} ({min(fractions):.1%} to {max(fractions):.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=100, help="of each spell")
    parser.add_argument("--rounds", type=int, default=2, help="each has four spells")
    parser.add_argument("--serve", metavar="FOLDER", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        asyncio.run(serve(options.nodes, options.jobs, options.serve))
    print(f"{options.nodes * 8:,} GPUs, {options.jobs:,} jobs")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        program = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        command = [sys.executable, "-m", "benchmarks.dashboard", *sys.argv[1:], "--serve", folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as server:
            try:
                link = server.stdout.readline().strip()
                time_the_views(browser, link, options.jobs)
                time_the_scheduler(browser, link, server, options.seconds, options.rounds)
            finally:
                server.kill()


if __name__ == "__main__":
    main()
