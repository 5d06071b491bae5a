import time
from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import add_cluster, cluster_of, names_a_cluster
from giveway._cli.options.values import add_json
from giveway._cli.printing.follower import JobReport, where
from giveway._cli.printing.job import print_outlook
from giveway._cli.printing.output import plain, print_json, print_table
from giveway._cli.printing.saving import print_saving
from giveway._protocol.client import ask
from giveway._protocol.home import find_home
from giveway._protocol.units import count_of, show_duration, show_memory


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="its id; in a cluster, POD or NAMESPACE/POD")
    add_json(parser)
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    if names_a_cluster(arguments):
        from giveway._backends import kubernetes

        job, show = kubernetes.why(*cluster_of(arguments), arguments.job), _print_pod
    else:
        job, show = ask(find_home(), "why", job=arguments.job), _print_job
    (print_json if arguments.json else show)(job)
    return 0


def _print_pod(job: JobReport) -> None:
    text = job["reason"]["text"]
    print(plain(f"{job['id']} is {job['state']}: {text}{'' if text.endswith(('.', '?')) else '.'}"))
    print_outlook(job.get("outlook"), time.time())
    if job.get("team"):
        gpus, times = count_of(job["gpus"], "GPU"), count_of(job["preemptions"], "time")
        print(plain(f"{gpus} for team {job['team']}, tier {job['tier']}; preempted {times}."))
    print_saving(job, time.time())
    if job["decisions"]:
        _print_decisions(job)


def _print_job(job: JobReport) -> None:
    now, state = job["now"], job["state"]
    if state == "waiting":
        news = f"has been waiting for {show_duration(now - job['waiting_since'])}"
    elif state == "running":
        news = f"has been running on {where(job)} for {show_duration(now - job['started_at'])}"
    elif state == "stopping":
        news = f"is stopping, with {show_duration(job['stop_at'] - now)} of grace left"
    else:
        code = "" if job["exit_code"] is None else f", exit code {job['exit_code']}"
        news = f"has ended ({state}{code})"
    print(f"Job {job['id']} {news}: {job['reason']['text']}.")
    print_outlook(job["outlook"], now)
    if job["idle"]:
        print(f"It is idle: {job['idle']['text']}.")
    if job["overdue_at"] and job["overdue_at"] > now:
        left = show_duration(job["overdue_at"] - now)
        print(f"Smaller jobs have gone past it. It becomes overdue in {left}.")
    gpus = count_of(job["gpus"], "virtual GPU" if job["virtual"] else "GPU")
    if job["elastic"]:
        gpus += " (elastic, {} to {})".format(*job["elastic"])
    if job["gpu_memory_mib"]:
        gpus += f" (allowed {show_memory(job['gpu_memory_mib'])} of GPU memory)"
    limit = f"; time limit {show_duration(job['time_limit'])}" if job["time_limit"] else ""
    print(
        f"{gpus} for {job['user']}, team {job['team']}, tier {job['tier']}; "
        f"checkpoint {job['checkpoint']}{limit}; preempted {count_of(job['preemptions'], 'time')}."
    )
    print_saving(job, now)
    _print_decisions(job)


def _print_decisions(job: JobReport) -> None:
    print()
    print_table(
        ["WHEN", "DECISION", "REASON"],
        (
            (
                time.strftime("%b %d %H:%M:%S", time.localtime(d["at"])),
                d["action"],
                d["reason"]["text"],
            )
            for d in job["decisions"]
        ),
        wrap=1,
    )
