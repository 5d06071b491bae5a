"""The dashboard at 8,000 GPUs and 50,000 jobs, in Chromium. Run: python -m benchmarks.dashboard

The server is the real engine, ledger and dashboard, with invented jobs. Its load is to end a job,
submit another and schedule: 20 times a second while views are timed, and then without a pause.
"""

import argparse
import asyncio
import gc
import itertools
import json
import operator
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import sync_playwright

from giveway._cli import main as command_line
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
# This lists what a page has asked for in the last so many seconds, with when in them.
REQUESTS_MADE = """(seconds) => performance.getEntriesByType("resource")
    .map((entry) => [(entry.startTime - performance.now()) / 1000 + seconds, entry.name])
    .filter(([at]) => at >= 0)"""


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
    gc.set_threshold(command_line._COLLECT_EVERY)
    sys.setswitchinterval(command_line._SWITCH_THREADS_EVERY)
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


def flat_out(server, seconds):
    """Return the steps a second, and their share of the server's CPU time."""

    def count():
        print(0, file=server.stdin, flush=True)
        return [float(each) for each in server.stdout.readline().split()]

    first = count()
    time.sleep(seconds)
    steps, took, steps_cpu, all_cpu = map(operator.sub, count(), first)
    return steps / took, steps_cpu / all_cpu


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


def time_the_scheduler(browser, link, server, seconds):
    flat_out(server, seconds)  # The first steps are slower, and the last view's work goes on.
    before, share_before = flat_out(server, seconds)
    pages = [opened(browser, f"{link}#jobs?q=user-{n}", "#jobs td")[0] for n in range(1, PAGES + 1)]
    pages.append(opened(browser, link, "#figures b")[0])
    watched, share_watched = flat_out(server, 2 * seconds)
    assert all(page.locator("#pulse").inner_text().startswith("Live") for page in pages)
    requests = [each for page in pages for each in page.evaluate(REQUESTS_MADE, 2 * seconds)]
    for page in pages:
        page.close()
    after, share_after = flat_out(server, seconds)
    alone = (before + after) / 2
    print(f"jobs a second with no page    {alone:6.0f} ({before:.0f} before, {after:.0f} after)")
    print(f"  with {PAGES} lists and an overview{watched:5.0f}, {1 - watched / alone:.1%} fewer")
    share_alone = (share_before + share_after) / 2
    print(f"scheduling's share of the server's CPU time: {share_alone:.1%} with no page,", end=" ")
    print(f"{share_watched:.1%} with them, {1 - share_watched / share_alone:.1%} less")
    with ThreadPoolExecutor(PAGES) as pool:
        sending = pool.submit(send_again, requests, pool)
        asked, _ = flat_out(server, 2 * seconds)
        count = sending.result()
    last, _ = flat_out(server, seconds)
    alone = (after + last) / 2
    print(f"jobs a second with no page    {alone:6.0f} ({after:.0f} before, {last:.0f} after)")
    print(f"  with their {count} requests alone {asked:5.0f}, {1 - asked / alone:.1%} fewer")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=50_000)
    parser.add_argument("--seconds", type=float, default=30, help="of each spell with no page")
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
                time_the_scheduler(browser, link, server, options.seconds)
            finally:
                server.kill()


if __name__ == "__main__":
    main()
