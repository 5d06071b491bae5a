import time
from argparse import ArgumentParser, Namespace

from giveway.cli.arguments import add_job, add_json
from giveway.cli.follow import where
from giveway.cli.output import print_json, print_table
from giveway.protocol.client import ask
from giveway.protocol.home import find_home
from giveway.protocol.units import count_of, show_duration


def add_arguments(parser: ArgumentParser) -> None:
    add_job(parser)
    add_json(parser)


def main(arguments: Namespace) -> int:
    job = ask(find_home(), "why", job=arguments.job)
    if arguments.json:
        print_json(job)
        return 0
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
    if job["overdue_at"] and job["overdue_at"] > now:
        left = show_duration(job["overdue_at"] - now)
        print(f"Smaller jobs have gone past it. It becomes overdue in {left}.")
    gpus = count_of(job["gpus"], "virtual GPU" if job["virtual"] else "GPU")
    limit = f"; time limit {show_duration(job['time_limit'])}" if job["time_limit"] else ""
    print(
        f"{gpus} for {job['user']}, team {job['team']}, tier {job['tier']}; "
        f"checkpoint {job['checkpoint']}{limit}; preempted {count_of(job['preemptions'], 'time')}."
    )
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
    return 0
