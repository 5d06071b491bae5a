"""This module prints a scheduler's status, with a table for each list that the status has."""

from __future__ import annotations

import itertools
import shlex
import time
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from giveway._cli.printing.calendar import cards_of, mark_of, print_calendar
from giveway._cli.printing.deadline import summarise_deadline
from giveway._cli.printing.output import plain, print_table, ranges
from giveway._cli.printing.phrases import (
    SHADOW_MODE,
    describe_counts,
    describe_reason,
    describe_values,
    gpu_noun,
)
from giveway._protocol.units import count_of, show_duration, show_memory

if TYPE_CHECKING:
    from collections.abc import Callable

    from giveway._protocol.status import (
        BookingStatus,
        GpuStatus,
        JobStatus,
        MigChangeStatus,
        ModelStatus,
        Quota,
        SchedulerStatus,
        ServerStatus,
        TeamStatus,
    )

    _Bookings = dict[int, BookingStatus]


class _Rows(NamedTuple):
    """These are the most jobs of each kind that are listed without --all."""

    running: int
    waiting: int
    ended: int


MOST_WAITING_ROWS = 100
_ROWS_IN_AN_OVERVIEW = _Rows(running=32, waiting=15, ended=10)
_ROWS_OF_CHOSEN_JOBS = _Rows(running=100, waiting=MOST_WAITING_ROWS, ended=100)
_MAX_LABEL_LENGTH = 24
_MAX_VALUES_LENGTH = 60
_MOST_MIG_CHANGES = 10
_MIG_CHANGES_SHOWN_FOR = 3600
_FREE = "free"
_AT_NOTICE = {
    "unreported": "reported no save on notice",
    "unhandled": "did not save on notice",
    "unsaved": "did not save on notice",
}


def print_status(
    status: SchedulerStatus, how_to_submit: str, user_name: Callable[[], str], *, all_jobs: bool
) -> None:
    server = status["server"]
    calendar = status.get("calendar", [])
    bookings = _bookings_by_card(calendar)
    if server.get("shadow"):
        print(SHADOW_MODE)
    if "models" in status:
        print(_summarise_models(status["models"], server))
    elif server.get("pid") is None:
        print("No server is running. These are the jobs that the last one had.")
    else:
        print(_summarise_gpus(status["gpus"], bookings, server))
    for problem in status["problems"]:
        print(f"Warning: {problem}")
    if status.get("gpus"):
        print()
        _print_gpus(status["gpus"], bookings)
    if status.get("models"):
        print()
        _print_models(status["models"])
    if calendar:
        print()
        print_calendar(calendar, of_cluster="models" in status)
    _print_mig_changes(status.get("mig_changes", []))
    if status["teams"]:
        print()
        _print_teams(status["teams"])
    print()
    if not status["jobs"]:
        print("No jobs." if server.get("shadow") else f"No jobs. {how_to_submit}")
        return
    _print_some_jobs(status, None if all_jobs else _ROWS_IN_AN_OVERVIEW, user_name)


def print_chosen_jobs(
    status: SchedulerStatus, user_name: Callable[[], str], *, all_jobs: bool
) -> None:
    """Print only the jobs, which the user has named or chosen by a filter."""
    if status["server"].get("shadow"):
        print(SHADOW_MODE)
    for problem in status["problems"]:
        print(f"Warning: {problem}")
    if status["jobs"]:
        _print_some_jobs(status, None if all_jobs else _ROWS_OF_CHOSEN_JOBS, user_name)
    else:
        print("No job matches.")


def _print_mig_changes(changes: list[MigChangeStatus]) -> None:
    """Print those that are under way, or have ended lately. A broken one is among the warnings."""
    recently = time.time() - _MIG_CHANGES_SHOWN_FOR
    shown = [
        change
        for change in changes
        if change["step"] != "broken" and (not change["has_ended"] or change["step_at"] > recently)
    ]
    if shown:
        print()
    for change in shown[:_MOST_MIG_CHANGES]:
        print(plain(f"On node {change['node']}, {change['text']}."))


# GPUs, counted by model.


def _summarise_models(models: list[ModelStatus], server: ServerStatus) -> str:
    gpus = count_of(round(sum(model["gpus"] for model in models), 1), "GPU")
    free = round(sum(model["free"] for model in models), 1)
    nodes = count_of(server["nodes"], "node")
    if "cluster" in server:
        return plain(f"{gpus} on {nodes}, {free:,} free. Slurm cluster: {server['cluster']}.")
    if server.get("shadow"):
        return f"{gpus} on {nodes}, {free:,} of which would be free."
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


def _bookings_by_card(calendar: list[BookingStatus]) -> _Bookings:
    """Return what each card is set aside for now, or else next. Maintenance goes first."""
    in_order = sorted(calendar, key=lambda each: not (each["has_begun"] and not each["team"]))
    marked = (each for each in reversed(in_order) if each["kind"] != "drained")
    return {card: booking for booking in marked for card in cards_of(booking)}


def _summarise_gpus(gpus: list[GpuStatus], bookings: _Bookings, server: ServerStatus) -> str:
    cards = [gpu for gpu in gpus if not gpu["mig_profile"]]
    slices = [gpu for gpu in gpus if gpu["mig_profile"]]
    total = count_of(server["gpus"], gpu_noun(virtual=server["virtual"]))
    summary = f"{total}, {_count_free(cards, bookings)} free"
    if slices:
        summary += f"; {count_of(len(slices), 'MIG slice')}, {_count_free(slices, bookings)} free"
    if (devices := server.get("visible_devices")) is not None:
        summary += f". It keeps to CUDA_VISIBLE_DEVICES={devices!r}"
    return f"{summary}. Policy: {server['policy'] or 'the defaults'}."


def _count_free(gpus: list[GpuStatus], bookings: _Bookings) -> int:
    return len([gpu for gpu in gpus if not _holders_of(gpu, bookings.get(gpu["index"]))])


def _describe_holders(gpu: GpuStatus, bookings: _Bookings) -> str:
    booking = bookings.get(gpu["index"])
    text = ", ".join(_holders_of(gpu, booking)) or _FREE
    return f"{text}; {mark_of(booking)}" if booking and not booking["has_begun"] else text


def _holders_of(gpu: GpuStatus, booking: BookingStatus | None) -> list[str]:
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
    if booking and booking["has_begun"]:
        holders.append(mark_of(booking))
    return holders


def _print_gpus(gpus: list[GpuStatus], bookings: _Bookings) -> None:
    if gpus[0]["virtual"]:
        # Virtual GPUs have no readings, so neighbours that are alike share a row.
        rows = (
            (ranges([gpu["index"] for gpu in alike]), "virtual", holders)
            for holders, alike in itertools.groupby(
                gpus, key=lambda gpu: _describe_holders(gpu, bookings)
            )
        )
        print_table(["GPU", "MODEL", "HELD BY"], rows, wrap_last=True)
    else:
        headers = ["GPU", "MODEL", "BUSY>", "MEMORY>", "HELD BY"]
        print_table(headers, (_gpu_row(gpu, bookings) for gpu in gpus), wrap_last=True)


def _gpu_row(gpu: GpuStatus, bookings: _Bookings) -> list[object]:
    model = gpu["model"]
    if gpu["mig_profile"]:
        model = f"MIG {gpu['mig_profile']} of GPU {gpu['slice_of']}"
    busy = None if gpu["utilisation"] is None else f"{gpu['utilisation']}%"
    memory = None
    if gpu["memory_mib"] and gpu["memory_used_mib"] is not None:
        memory = f"{show_memory(gpu['memory_used_mib'])} of {show_memory(gpu['memory_mib'])}"
    return [gpu["index"], model, busy, memory, _describe_holders(gpu, bookings)]


# Teams.


def _print_teams(teams: list[TeamStatus]) -> None:
    headers = ["TEAM", "USED>", "GUARANTEE>", "BORROWED>", "LIMIT>", "PROTECTED>"]
    print_table(headers, map(_team_row, teams))
    for team in teams:
        held = []
        if most := team.get("cpu_limit"):
            held.append(f"{team['cpus']} of its {count_of(most, 'CPU')}")
        if most_mib := team.get("memory_limit_mib"):
            held.append(
                f"{show_memory(team['memory_mib'])} of its {show_memory(most_mib)} of memory"
            )
        for profile, most in team.get("mig_limit", {}).items():
            slices = count_of(most, f"MIG {profile} slice")
            held.append(f"{team['mig_slices'][profile]:,} of its {slices}")
        if held:
            print(plain(f"Team {team['name']} holds {', and '.join(held)}."))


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


def _print_some_jobs(
    status: SchedulerStatus, most: _Rows | None, user_name: Callable[[], str]
) -> None:
    jobs = status["jobs"]
    running = [job for job in jobs if job["state"] in ("running", "stopping")]
    waiting = [job for job in jobs if job["state"] == "waiting"]
    ended = [job for job in jobs if job.get("ended_at") is not None]
    if most:
        running = _own_first(running, most.running, user_name)
        waiting = _own_first(waiting, most.waiting, user_name)
        ended = _own_first(ended[::-1], most.ended, user_name)[::-1]
    shown = running + waiting + ended
    with_names = any("name" in job for job in shown)
    rows = [_job_row(job, status["server"]["now"], with_names) for job in shown]
    print_table(list(rows[0]), (list(row.values()) for row in rows), wrap_last=True)

    counts = Counter(status.get("job_counts") or [job["state"] for job in jobs])
    if unlisted := counts - Counter(job["state"] for job in shown):
        listable = len(jobs) + status.get("waiting_left_out", 0)
        advice = "--all lists them" if listable == counts.total() else "'giveway why' explains any"
        print(f"... and {unlisted.total():,} more: {describe_counts(unlisted)}. {advice}.")


def _own_first(jobs: list[JobStatus], count: int, user_name: Callable[[], str]) -> list[JobStatus]:
    """Return the jobs as they are if they fit, or else so many, with the user's own first."""
    if len(jobs) <= count:
        return jobs
    user = user_name()  # On Kubernetes this takes a request.
    # A Job that `run` did not make names no user. If it has a command, it is in their namespace.
    return sorted(jobs, key=lambda job: (job.get("user") != user, not job.get("command")))[:count]


def _job_row(job: JobStatus, now: float, with_names: bool) -> dict[str, object]:
    """Return a job's cells by their headers. All the jobs of one status have the same ones."""
    row: dict[str, object] = {"JOB": job["id"]}
    if with_names:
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
    """Return a task's values, or a job's name, or else its command, cut to fit a column."""
    if values := describe_values(job):
        return values if len(values) <= _MAX_VALUES_LENGTH else f"{values[:_MAX_VALUES_LENGTH]}..."
    label = job.get("name")
    if not label and (command := job.get("command")):
        label = " ".join(shlex.join(command).split())
    if label and len(label) > _MAX_LABEL_LENGTH:
        return label[: _MAX_LABEL_LENGTH - 3] + "..."
    return label


def _time_in_state(job: JobStatus, now: float) -> str:
    if ended_at := job.get("ended_at"):
        return f"{show_duration(now - ended_at)} ago"
    since = job["waiting_since"] or job["started_at"] or now
    return show_duration(now - since)


def _detail(job: JobStatus) -> str:
    if job["state"] == "running" and job["standing"]:
        detail = str(job["standing"])
        if job.get("held"):
            detail += "; on hold once it is queued again"
        if job["over_cap"]:
            detail += ", unprotected: beyond the cap"
    else:
        detail = describe_reason(job)
        if job["state"] == "waiting" and job["over_cap"]:
            detail += "; unprotected: beyond the cap"
    if job["state"] == "running" and job["idle"]:
        detail += f"; idle: {job['idle']['text']}"
    if job.get("ended_at") and (ran := job.get("ran")):
        detail += f"; ran {show_duration(ran)}"
    if at_notice := _AT_NOTICE.get(job["at_notice"] or ""):
        detail += f"; {at_notice}"
    if deadline := summarise_deadline(job):
        detail += f"; {deadline}"
    return detail
