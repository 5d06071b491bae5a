import itertools
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from giveway._cli.options.backend import add_cluster, cluster_of, names_a_cluster
from giveway._cli.options.values import add_json
from giveway._cli.printing.output import print_json, print_table, ranges
from giveway._cli.printing.saving import remark_on_saving
from giveway._protocol.client import ask
from giveway._protocol.home import find_home
from giveway._protocol.units import count_of, show_duration, show_memory

Report = dict[str, Any]

_STATE_ORDER = {"running": 0, "stopping": 0, "waiting": 1}
_LONGEST_LABEL = 24


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="list every job that has ended")
    add_json(parser)
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    if names_a_cluster(arguments):
        from giveway._backends import kubernetes

        status, show = kubernetes.status(*cluster_of(arguments)), _print_cluster
    else:
        status, show = ask(find_home(), "status", all=arguments.all), _print_machine
    status.pop("mig", None)  # It is for mig-plan, and not public.
    (print_json if arguments.json else show)(status)
    return 0


def _print_cluster(status: Report) -> None:
    server, models, jobs = status["server"], status["models"], status["jobs"]
    gpus = count_of(round(sum(model["gpus"] for model in models), 1), "GPU")
    free = round(sum(model["free"] for model in models), 1)
    nodes = count_of(server["nodes"], "node")
    print(f"{gpus} on {nodes}, {free:,} free. Leader: {server['leader'] or 'none'}.")
    _print_tables(status, _print_models, models)
    if not jobs:
        print("No jobs. A pod opts in with: schedulerName: giveway")
        return
    print_table(
        ["JOB", "PODS>", "TEAM", "TIER", "GPUS>", "STATE", "FOR>", "DETAIL"],
        (
            (
                *(job[key] for key in ("id", "pods", "team", "tier", "gpus", "state")),
                show_duration(server["now"] - (job["waiting_since"] or job["started_at"])),
                _detail(job) + remark_on_saving(job),
            )
            for job in jobs
        ),
        wrap=1,
    )
    if more := sum(status["job_counts"].values()) - len(jobs):
        print(f"... and {more:,} more. 'giveway why' explains any pod.")


def _print_models(models: list[Report]) -> None:
    keys = ("model", "slice", "devices", "gpus", "free", "cordoned", "failed")
    rows = ([model[key] for key in keys] for model in models)
    print_table(["MODEL", "CUT AS", "DEVICES>", "GPUS>", "FREE>", "CORDONED>", "FAILED>"], rows)


def _print_machine(status: Report) -> None:
    server, gpus = status["server"], status["gpus"]
    slices = [gpu for gpu in gpus if gpu["mig_profile"]]
    free = sum(_holder(gpu) == "free" for gpu in gpus if not gpu["mig_profile"])
    total = count_of(server["gpus"], "virtual GPU" if server["virtual"] else "GPU")
    free_slices = sum(_holder(gpu) == "free" for gpu in slices)
    cut = f"; {count_of(len(slices), 'MIG slice')}, {free_slices} free" if slices else ""
    print(f"{total}, {free} free{cut}. Policy: {server['policy'] or 'the defaults'}.")
    _print_tables(status, _print_gpus, gpus)
    _print_jobs(status["jobs"], server["now"])


def _print_tables(
    status: Report, show_gpus: Callable[[list[Report]], None], gpus: list[Report]
) -> None:
    for problem in status["problems"]:
        print(f"Warning: {problem}")
    for show, rows in ((show_gpus, gpus), (_print_teams, status["teams"])):
        if rows:
            print()
            show(rows)
    print()


def _holder(gpu: Report) -> str:
    holders = [f"job {job}" for job in gpu["jobs"]]
    if 0 < gpu["share_given"] < 1:
        holders.append(f"{1 - gpu['share_given']:.3g} free to share")
    if gpu["mig_on"]:
        holders.append("MIG is on")
    holders += [
        f"{use['user']} outside Giveway (pid {', '.join(map(str, use['pids']))})"
        for use in gpu["outside"]
    ]
    if gpu["state"] != "open":
        holders.append(f"unusable: {gpu['fault']}" if gpu["fault"] else gpu["state"])
    return ", ".join(holders) or "free"


def _print_gpus(gpus: list[Report]) -> None:
    if gpus[0]["virtual"]:
        alike = itertools.groupby(gpus, key=_holder)
        rows = [(ranges([gpu["index"] for gpu in run]), "virtual", holder) for holder, run in alike]
        print_table(["GPU", "MODEL", "HELD BY"], rows, wrap=1)
        return
    print_table(
        ["GPU", "MODEL", "BUSY>", "MEMORY>", "HELD BY"],
        (
            (
                gpu["index"],
                f"MIG {gpu['mig_profile']} of GPU {gpu['slice_of']}"
                if gpu["mig_profile"]
                else gpu["model"],
                None if gpu["utilisation"] is None else f"{gpu['utilisation']}%",
                gpu["memory_mib"]
                and f"{show_memory(gpu['memory_used_mib'])} of {show_memory(gpu['memory_mib'])}",
                _holder(gpu),
            )
            for gpu in gpus
        ),
        wrap=1,
    )


def _quota(quota: float | dict[str, float] | None) -> object:
    return (
        ", ".join(f"{n} {model}" for model, n in quota.items())
        if isinstance(quota, dict)
        else quota
    )


def _print_teams(teams: list[Report]) -> None:
    print_table(
        ["TEAM", "USED>", "GUARANTEE>", "BORROWED>", "LIMIT>", "PROTECTED>"],
        (
            (
                team["name"] + (f" (in {team['parent']})" if team["parent"] else ""),
                f"{team['used']}"
                + (f" ({team['over_limit']} over limit)" * bool(team["over_limit"])),
                _quota(team["guarantee"]),
                f"{team['borrowed']}" + f" + {team['spare']} spare" * bool(team["spare"]),
                _quota(team["limit"]),
                f"{team['protected']}"
                + ("" if team["protected_cap"] is None else f" of {team['protected_cap']}"),
            )
            for team in teams
        ),
    )


def _print_jobs(jobs: list[Report], now: float) -> None:
    if not jobs:
        print("No jobs. Submit one with: giveway run -- COMMAND")
        return
    print_table(
        ["JOB", "NAME", "USER", "TEAM", "TIER", "GPUS>", "STATE", "FOR>", "DETAIL"],
        (
            (
                job["id"],
                _label(job),
                *(job[key] for key in ("user", "team", "tier", "gpus", "state")),
                show_duration(now - (job["ended_at"] or job["waiting_since"] or job["started_at"]))
                + (" ago" if job["ended_at"] else ""),
                _detail(job) + remark_on_saving(job),
            )
            for job in sorted(jobs, key=lambda job: _STATE_ORDER.get(job["state"], 2))
        ),
        wrap=1,
    )


def _label(job: Report) -> str | None:
    label = job["name"] or (job["command"] and " ".join(shlex.join(job["command"]).split()))
    return (
        label if not label or len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 3] + "..."
    )


def _detail(job: Report) -> str:
    if job.get("exit_code") is not None:
        return f"exit code {job['exit_code']}"
    if job["state"] == "running":
        idle = f"; idle: {job['idle']['text']}" if job["idle"] else ""
        return f"{job['standing']}{', unprotected: beyond the cap' * job['over_cap']}{idle}"
    return str(job["reason"]["text"])
