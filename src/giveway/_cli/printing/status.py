"""This module prints a scheduler's status, with a table for each list that the status has."""

from __future__ import annotations

import itertools
import shlex
from typing import TYPE_CHECKING

from giveway._cli.printing.output import print_table, ranges
from giveway._cli.printing.phrases import describe_reason, gpu_noun
from giveway._protocol.units import count_of, show_duration, show_memory

if TYPE_CHECKING:
    from giveway._protocol.status import (
        GpuStatus,
        JobStatus,
        ModelStatus,
        Quota,
        SchedulerStatus,
        ServerStatus,
        TeamStatus,
    )

_STATE_ORDER = {"running": 0, "stopping": 0, "waiting": 1}
_ENDED_ORDER = 2
_MAX_LABEL_LENGTH = 24
_FREE = "free"
_AT_NOTICE = {
    "unreported": "reported no save on notice",
    "unhandled": "did not save on notice",
    "unsaved": "did not save on notice",
}


def print_status(status: SchedulerStatus, how_to_submit: str) -> None:
    server = status["server"]
    if "models" in status:
        print(_summarise_models(status["models"], server))
    else:
        print(_summarise_gpus(status["gpus"], server))
    for problem in status["problems"]:
        print(f"Warning: {problem}")
    if status.get("gpus"):
        print()
        _print_gpus(status["gpus"])
    if status.get("models"):
        print()
        _print_models(status["models"])
    if status["teams"]:
        print()
        _print_teams(status["teams"])
    print()
    if not status["jobs"]:
        print(f"No jobs. {how_to_submit}")
        return
    _print_jobs(status["jobs"], server["now"])
    unlisted = sum(status.get("job_counts", {}).values()) - len(status["jobs"])
    if unlisted > 0:
        print(f"... and {unlisted:,} more. 'giveway why' explains any of them.")


# GPUs, counted by model.


def _summarise_models(models: list[ModelStatus], server: ServerStatus) -> str:
    gpus = count_of(round(sum(model["gpus"] for model in models), 1), "GPU")
    free = round(sum(model["free"] for model in models), 1)
    nodes = count_of(server["nodes"], "node")
    return f"{gpus} on {nodes}, {free:,} free. Leader: {server['leader'] or 'none'}."


def _print_models(models: list[ModelStatus]) -> None:
    rows = (
        (
            model["model"],
            model["slice"],
            model["devices"],
            model["gpus"],
            model["free"],
            model["cordoned"],
            model["failed"],
        )
        for model in models
    )
    print_table(["MODEL", "SLICE", "DEVICES>", "GPUS>", "FREE>", "CORDONED>", "FAILED>"], rows)


# GPUs, one by one.


def _summarise_gpus(gpus: list[GpuStatus], server: ServerStatus) -> str:
    cards = [gpu for gpu in gpus if not gpu["mig_profile"]]
    slices = [gpu for gpu in gpus if gpu["mig_profile"]]
    total = count_of(server["gpus"], gpu_noun(virtual=server["virtual"]))
    summary = f"{total}, {_count_free(cards)} free"
    if slices:
        summary += f"; {count_of(len(slices), 'MIG slice')}, {_count_free(slices)} free"
    if (devices := server.get("visible_devices")) is not None:
        summary += f". It keeps to CUDA_VISIBLE_DEVICES={devices!r}"
    return f"{summary}. Policy: {server['policy'] or 'the defaults'}."


def _count_free(gpus: list[GpuStatus]) -> int:
    return len([gpu for gpu in gpus if _describe_holders(gpu) == _FREE])


def _describe_holders(gpu: GpuStatus) -> str:
    holders = [f"job {job}" for job in gpu["jobs"]]
    if 0 < gpu["share_given"] < 1:
        holders.append(f"{1 - gpu['share_given']:.3g} free to share")
    if gpu["mig_on"]:
        holders.append("MIG is on")
    for use in gpu["outside"]:
        pids = f"pid {', '.join(map(str, use['pids']))}" if use["pids"] else "no process is listed"
        holders.append(f"{use['user']} outside Giveway ({pids})")
    if gpu["state"] != "open":
        holders.append(f"unusable: {gpu['fault']}" if gpu["fault"] else gpu["state"])
    return ", ".join(holders) or _FREE


def _print_gpus(gpus: list[GpuStatus]) -> None:
    if gpus[0]["virtual"]:
        # Virtual GPUs have no readings, so neighbours that are alike share a row.
        rows = (
            (ranges([gpu["index"] for gpu in alike]), "virtual", holders)
            for holders, alike in itertools.groupby(gpus, key=_describe_holders)
        )
        print_table(["GPU", "MODEL", "HELD BY"], rows, wrap_last=True)
    else:
        headers = ["GPU", "MODEL", "BUSY>", "MEMORY>", "HELD BY"]
        print_table(headers, map(_gpu_row, gpus), wrap_last=True)


def _gpu_row(gpu: GpuStatus) -> list[object]:
    model = gpu["model"]
    if gpu["mig_profile"]:
        model = f"MIG {gpu['mig_profile']} of GPU {gpu['slice_of']}"
    busy = None if gpu["utilisation"] is None else f"{gpu['utilisation']}%"
    memory = None
    if gpu["memory_mib"] and gpu["memory_used_mib"] is not None:
        memory = f"{show_memory(gpu['memory_used_mib'])} of {show_memory(gpu['memory_mib'])}"
    return [gpu["index"], model, busy, memory, _describe_holders(gpu)]


# Teams.


def _print_teams(teams: list[TeamStatus]) -> None:
    headers = ["TEAM", "USED>", "GUARANTEE>", "BORROWED>", "LIMIT>", "PROTECTED>"]
    print_table(headers, map(_team_row, teams))


def _team_row(team: TeamStatus) -> list[object]:
    parent = f" (in {team['parent']})" if team["parent"] else ""
    over_limit = f" ({team['over_limit']} over limit)" if team["over_limit"] else ""
    elastic = f" + {team['spare']} spare" if team["spare"] else ""
    cap = "" if team["protected_cap"] is None else f" of {team['protected_cap']}"
    return [
        f"{team['name']}{parent}",
        f"{team['used']}{over_limit}",
        _show_quota(team["guarantee"]),
        f"{team['borrowed']}{elastic}",
        _show_quota(team["limit"]),
        f"{team['protected']}{cap}",
    ]


def _show_quota(quota: Quota) -> object:
    if isinstance(quota, dict):
        return ", ".join(f"{gpus} {model}" for model, gpus in quota.items())
    return quota


# Jobs.


def _print_jobs(jobs: list[JobStatus], now: float) -> None:
    ordered = sorted(jobs, key=lambda job: _STATE_ORDER.get(job["state"], _ENDED_ORDER))
    rows = [_job_row(job, now) for job in ordered]
    print_table(list(rows[0]), (list(row.values()) for row in rows), wrap_last=True)


def _job_row(job: JobStatus, now: float) -> dict[str, object]:
    """Return a job's cells by their headers. All the jobs of one status have the same ones."""
    row: dict[str, object] = {"JOB": job["id"]}
    if "name" in job:
        row["NAME"] = _label(job)
        row["USER"] = job["user"]
    if "pods" in job:
        row["PODS>"] = job["pods"]
    return row | {
        "TEAM": job["team"],
        "TIER": job["tier"],
        "GPUS>": job["gpus"],
        "STATE": job["state"],
        "FOR>": _time_in_state(job, now),
        "DETAIL": _detail(job),
    }


def _label(job: JobStatus) -> str | None:
    """Return a job's name, or else its command, cut to fit a column."""
    label = job["name"]
    if not label and job["command"]:
        label = " ".join(shlex.join(job["command"]).split())
    if label and len(label) > _MAX_LABEL_LENGTH:
        return label[: _MAX_LABEL_LENGTH - 3] + "..."
    return label


def _time_in_state(job: JobStatus, now: float) -> str:
    if ended_at := job.get("ended_at"):
        return f"{show_duration(now - ended_at)} ago"
    since = job["waiting_since"] or job["started_at"] or now
    return show_duration(now - since)


def _detail(job: JobStatus) -> str:
    if job["state"] == "running":
        detail = str(job["standing"])
        if job["over_cap"]:
            detail += ", unprotected: beyond the cap"
        if job["idle"]:
            detail += f"; idle: {job['idle']['text']}"
    else:
        detail = describe_reason(job)
        if job["state"] == "waiting" and job["over_cap"]:
            detail += "; unprotected: beyond the cap"
    if at_notice := _AT_NOTICE.get(job["at_notice"] or ""):
        detail += f"; {at_notice}"
    return detail
