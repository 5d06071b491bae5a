"""How near the `slurm` baseline comes to a real Slurm, on one small workload.

    python -m benchmarks.slurm_fidelity [--seeds 1 2] [--runs 2] [--baseline NAME] [--keep FOLDER]

Each seed's workload runs on some real clusters at once, which `giveway export slurm` sets up. A
second shows how near Slurm comes to itself. It needs root, Slurm, slurmdbd and MariaDB, and takes
about 10 minutes, in which it mostly sleeps. With --keep, the real runs are saved in a folder, and
those that it has already are not run again.
"""

import argparse
import csv
import itertools
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.slurm.cluster import SlurmCluster
from tests.slurm.exporting import run_export, settings_in
from tests.support import giveway

NODES, GPUS_PER_NODE, CPUS_PER_GPU = 4, 4, 2
JOBS = 36
ARRIVALS_END = 280
SAVE_TIME = RESTART_TIME = 5
TEAMS = ("vision", "speech", "search")
USER = "nobody"
POLICY = {
    "teams": {team: {"users": [USER]} for team in TEAMS},
    "preemption": {"grace": 20, "save_time": SAVE_TIME, "restart_time": RESTART_TIME},
}
SCHEDULER_PARAMETERS = {"slurm": None, "slurm-youngest": "preempt_youngest_first"}
LONGEST_RUN = 3600

# This is a job as a replay has it. Every node runs it, and the first keeps the records.
# Slurm 22.05 does not requeue a job that exits within its grace, so it requeues itself, as a script
# with giveway.checkpoint does.
TASK = f"""\
job=$1 duration=$2 checkpoint=$3 restart=0 saved=0
note() {{ if [ "$SLURM_PROCID" = 0 ]; then echo "$EPOCHREALTIME $*" >> "$job.runs"; fi; }}
stop() {{
    trap - TERM
    kill $!
    progress=$(( ${{EPOCHREALTIME/./}} / 1000 - began - restart ))
    if [ "$checkpoint" = on-notice ] && (( progress > 0 )); then (( saved += progress )); fi
    sleep {SAVE_TIME}
    echo "$saved" > "$job.saved"
    note preempted
    if [ "$SLURM_PROCID" = 0 ]; then scontrol requeue Incomplete "$SLURM_JOB_ID"; fi
    exec sleep 60
}}
if [ -e "$job.saved" ]; then saved=$(< "$job.saved") restart={RESTART_TIME * 1000}; fi
began=$(( ${{EPOCHREALTIME/./}} / 1000 ))
trap stop TERM
note started
sleep "$(( restart + duration * 1000 - saved ))e-3" &
wait
note finished
"""


class Job(NamedTuple):
    """A Job is one row of the history."""

    job: str
    team: str
    user: str
    tier: str
    submit: int
    duration: int
    gpus: int
    time_limit: int | None
    checkpoint: str


def workload(seed):
    """Return more work than the cluster can do as it comes. Most early jobs are of one team."""
    chance = random.Random(seed)
    jobs = []
    for number, submit in enumerate(sorted(chance.sample(range(ARRIVALS_END), JOBS))):
        duration = chance.randint(20, 70)
        is_early = submit < ARRIVALS_END / 2
        jobs.append(
            Job(
                job=f"j{number}",
                team=chance.choices(TEAMS, [6, 2, 1] if is_early else [1, 1, 1])[0],
                user=USER,
                tier=chance.choices(["critical", "standard", "experiment"], [1, 5, 4])[0],
                submit=submit,
                duration=duration,
                gpus=chance.choice([1, 1, 2, 2, 4, 4, 8]),
                time_limit=60 * (int(duration * chance.uniform(1.3, 3)) // 60 + 1),
                checkpoint=chance.choice(["on-notice", "never"]),
            )
        )
    return jobs


# A schedule has each job's runs, by its name. A run is its start and its end, in seconds.


def run_on_slurm(jobs, baseline):
    """Return the schedule, and how many jobs Slurm says that backfill started."""
    with SlurmCluster(NODES, GPUS_PER_NODE, cpus=GPUS_PER_NODE * CPUS_PER_GPU) as slurm:
        (slurm.folder / "task.sh").write_text(TASK)
        set_up(slurm, baseline)
        origin = time.time()
        for job in jobs:
            time.sleep(max(0, origin + job.submit - time.time()))
            submit(slurm, job)
        while slurm.run("squeue", "--noheader"):
            assert time.time() < origin + LONGEST_RUN, slurm.run("squeue")
            time.sleep(10)
        schedule = {job.job: read_runs(slurm.folder / f"{job.job}.runs", origin) for job in jobs}
        flags = slurm.run(
            "sacct", "--allusers", "-X", "-D", "-P", "-S", "now-2hours", "-o", "Flags"
        )
        return {"schedule": schedule, "backfilled": flags.count("SchedBackfill")}


def set_up(slurm, baseline):
    """Apply the export, and undo what makes the tests' cluster quicker than Slurm's defaults.

    The restart also begins the periods in which priorities are calculated, as a replay's start
    does. A job's CPUs are in proportion to its GPUs, so fair share needs no billing weights.
    """
    settings = settings_in(run_export(slurm, json.dumps(POLICY)))
    slurm.configure({"SchedulerParameters": SCHEDULER_PARAMETERS[baseline]} | settings)


def submit(slurm, job):
    nodes = max(1, job.gpus // GPUS_PER_NODE)
    gpus = job.gpus // nodes
    slurm.submit(
        f"--job-name={job.job}",
        f"--account={job.team}",
        f"--qos={job.tier}",
        f"--nodes={nodes}",
        "--ntasks-per-node=1",
        f"--gres=gpu:{gpus}",
        f"--cpus-per-task={gpus * CPUS_PER_GPU}",
        f"--time={job.time_limit // 60}",
        "--requeue",
        script=f"srun bash task.sh {job.job} {job.duration} {job.checkpoint}",
        user=USER,
    )


def read_runs(path, origin):
    times, events = zip(*map(str.split, path.read_text().splitlines()), strict=True)
    preemptions = len(events) // 2 - 1
    assert events == ("started", "preempted") * preemptions + ("started", "finished"), (
        path,
        events,
    )
    seconds = [round(float(each) - origin, 2) for each in times]
    return list(zip(seconds[::2], seconds[1::2], strict=True))


def replay(jobs, baseline, policy=POLICY):
    with tempfile.TemporaryDirectory() as name:
        history, policy_file, log = (Path(name, each) for each in ("in.csv", "p.yaml", "out.csv"))
        with history.open("w", newline="") as file:
            csv.writer(file).writerows([Job._fields, *jobs])
        policy_file.write_text(json.dumps(policy))
        inputs = [history, "--nodes", f"{NODES}x{GPUS_PER_NODE}", "--policy", policy_file]
        done = giveway("simulate", *inputs, "--baseline", baseline, "--runs", log)
        assert done.returncode == 0, done.stderr
        runs = {job.job: set() for job in jobs}
        for row in csv.DictReader(log.read_text().splitlines()):
            runs[row["job"]].add((float(row["start"]), float(row["end"])))
    return {job: sorted(own) for job, own in runs.items()}


def replays(jobs, baseline):
    """Return the baseline's schedule, and those of the controls."""
    no_preemption = POLICY | {"preemption": POLICY["preemption"] | {"enabled": False}}
    return {
        "The baseline": replay(jobs, baseline),
        "Without time limits": replay([job._replace(time_limit=None) for job in jobs], baseline),
        "Without fair share": replay([job._replace(team=TEAMS[0]) for job in jobs], baseline),
        "Without preemption": replay(jobs, baseline, no_preemption),
        "`pooled`": replay(jobs, "pooled"),
        "`fifo`": replay(jobs, "fifo"),
    }


def figures(jobs, schedule, real):
    """Return how near a schedule comes to the real one. A job's start is that of its first run."""
    starts = [(schedule[job.job][0][0], real[job.job][0][0]) for job in jobs]
    errors = [abs(ours - theirs) for ours, theirs in starts]
    # Jobs that really started within a second of each other have no order to get right.
    in_order = [
        (first[0] - second[0]) * (first[1] - second[1]) > 0
        for first, second in itertools.combinations(starts, 2)
        if abs(first[1] - second[1]) > 1
    ]
    preempted, really = ({job for job in each if each[job][1:]} for each in (schedule, real))
    delays = [schedule[job.job][-1][1] - job.submit - job.duration for job in jobs]
    return {
        "Start error, median": f"{statistics.median(errors):.0f}",
        "Start error, mean": f"{statistics.fmean(errors):.0f}",
        "Pairs in order": f"{statistics.fmean(in_order):.0%}",
        "Preemptions": sum(len(runs) - 1 for runs in schedule.values()),
        "Same victims": f"{len(preempted & really)} of {len(really)}",
        "Mean delay": f"{statistics.fmean(delays):.0f}",
    }


def real_run(path, seed, baseline):
    if not path.exists():
        path.write_text(json.dumps(run_on_slurm(workload(seed), baseline)))
    return json.loads(path.read_text())


def report(seed, baseline, real, *again):
    jobs = workload(seed)
    schedules = {"Slurm": real["schedule"]}
    schedules |= {f"Slurm, run {n}": each["schedule"] for n, each in enumerate(again, start=2)}
    schedules |= replays(jobs, baseline)
    rows = {name: figures(jobs, each, real["schedule"]) for name, each in schedules.items()}
    print(f"\nSlurm's backfill started {real['backfilled']} runs. Times are in seconds.\n")
    print("", f"Seed {seed}", *rows["Slurm"], "", sep=" | ")
    for name, row in rows.items():
        print("", name, *row.values(), "", sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--baseline", default="slurm", choices=SCHEDULER_PARAMETERS)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    seeds, baseline = arguments.seeds, arguments.baseline
    with (
        tempfile.TemporaryDirectory() as name,
        ThreadPoolExecutor(arguments.runs * len(seeds)) as pool,
    ):
        folder = arguments.keep or Path(name)
        folder.mkdir(exist_ok=True)
        running = {
            seed: [
                pool.submit(real_run, folder / f"{baseline}-{seed}-{run}.json", seed, baseline)
                for run in range(arguments.runs)
            ]
            for seed in seeds
        }
        for seed, runs in running.items():
            report(seed, baseline, *(run.result() for run in runs))


if __name__ == "__main__":
    main()
