"""This module prints one job: its story for `why`, or what would become of it for a dry run.

A line is printed only if the scheduler has reported what it needs.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from giveway._cli.printing.calendar import describe_closure, describe_periods_ahead
from giveway._cli.printing.deadline import describe_deadline, describe_deadline_of_dry_run
from giveway._cli.printing.output import plain, print_table, remark
from giveway._cli.printing.phrases import (
    SHADOW_MODE,
    describe_cards,
    describe_reason,
    describe_values,
    gpu_noun,
    subject,
    with_reason,
)
from giveway._protocol.quoting import one_line
from giveway._protocol.task_numbers import TaskNumbers, split_task_id, task_id
from giveway._protocol.units import count_of, show_duration, show_memory

if TYPE_CHECKING:
    from giveway._protocol.status import (
        DecisionStatus,
        DryRunPlan,
        DryRunStatus,
        JobStatus,
        JobStory,
        ReasonStatus,
        RepeatStatus,
        StartEstimateStatus,
        VictimStatus,
    )

_AT_ONCE = 1.0
_LONGEST_LINE = 300
_MOST_POOLS = 8
_COLOUR = r"\x1b\[[0-9;]*[A-Za-z]"
_FATES = {"resized": "shrink", "consolidation": "move to other GPUs"}
_AT_NOTICE = {
    "saved": "It saved at its last notice.",
    "unreported": "At its last notice it reported no save, so Giveway assumes that it saved.",
    "unhandled": "It claims to save on notice, and did not: it had no handler for the signal.",
    "unsaved": "It claims to save on notice, and failed or was stopped with no save reported.",
}


def print_story(story: JobStory, last_output: Sequence[bytes] = ()) -> None:
    now = story.get("now") or time.time()
    verb = "would be" if story.get("shadow") else "is"
    lines = [
        SHADOW_MODE if story.get("shadow") else None,
        _describe_job(story, now),
        describe_closure(story["reason"]),
        *_describe_tasks(story),
        *describe_periods_ahead(story),
        _describe_estimate(story.get("outlook"), story["reason"], now, verb),
        *describe_deadline(story),
        _describe_cap(story),
        _describe_idleness(story),
        _describe_overtaking(story, now),
        _describe_request(story),
        _describe_devices(story),
        _describe_use(story),
        _describe_last_checkpoint(story, now),
        _AT_NOTICE.get(story.get("at_notice") or ""),
        *_describe_files(story),
    ]
    for line in lines:
        if line:
            print(plain(line))
    if last_output:
        print("\nIts last lines were:")
        for data in last_output:
            # A progress bar rewrites its line, and a terminal would show only the last of that.
            text = data.decode(errors="replace").rstrip().rpartition("\r")[2].expandtabs()
            print(f"  {plain(re.sub(_COLOUR, '', text)[:_LONGEST_LINE])}")
    if story["decisions"]:
        print()
        _print_decisions(story["decisions"])


def print_repeat(repeat: RepeatStatus, how: str) -> None:
    """Print the id of what runs again, as `run -d` would, and remark on the rest."""
    job_id = repeat["id"]
    if not repeat["count"]:
        remark(
            f"job {job_id} waits already, or nothing of it has failed. "
            "'giveway resume' also takes what was cancelled or timed out"
        )
        return
    print(job_id)
    what = f"job {job_id} is" if repeat["count"] == 1 else f"{repeat['count']:,} tasks are"
    remark(f"{what} queued again, {how}")
    for dependent in repeat["dependents"]:
        remark(f"job {dependent} was cancelled because that did not succeed. It is waiting again")


def print_dry_run(dry_run: DryRunStatus | DryRunPlan) -> None:
    if "plan" in dry_run:
        print("\n".join(cast("DryRunPlan", dry_run)["plan"]))
    else:
        _print_forecast(dry_run)
    print("Nothing was submitted.")


def _print_forecast(dry_run: DryRunStatus) -> None:
    if tasks := dry_run.get("tasks"):
        print(f"It is a sweep of {count_of(tasks, 'task')}. This is about the first.")
    estimate = dry_run["outlook"]
    start_at = estimate["start_at"]
    if start_at is not None and dry_run["standing"] and start_at - dry_run["now"] < _AT_ONCE:
        print(plain(f"It would start at once {_describe_start(dry_run)}."))
    else:
        reason = dry_run["reason"]
        print(plain(with_reason("It would wait", reason["text"])) if reason else "It would wait.")
        if closure := describe_closure(reason):
            print(closure)
        print(_describe_estimate(estimate, reason, dry_run["now"], verb="would be"))
        if dry_run["standing"]:
            print(plain(f"It would run {_describe_start(dry_run)}."))
    for victim in estimate["giving_way"]:
        print(plain(_describe_victim(victim)))
    for line in describe_deadline_of_dry_run(dry_run):
        print(plain(line))


def _describe_job(story: JobStory, now: float) -> str:
    values = f" ({describe_values(story)})" if story.get("values") else ""
    name = subject(story)
    statement = f"{name[0].upper()}{name[1:]}{values} {_describe_state(story, now)}"
    has = "it has " if story.get("tasks") else ""
    return with_reason(statement, has + describe_reason(story))


def _describe_tasks(story: JobStory) -> Iterator[str]:
    by_state = story.get("task_numbers")
    if not by_state:
        return
    sweep_id, _ = split_task_id(story["id"])
    for state, numbers in by_state.items():
        yield one_line(f"  {state}: {sweep_id}.{numbers}")
    cap = f"It runs {story['at_once']:,} at once. " if story["at_once"] else ""
    yield f"{cap}'giveway status {sweep_id}' lists its tasks."
    if failed := by_state.get("failed"):
        first = task_id(sweep_id, TaskNumbers.parse(failed).first)
        yield f"'giveway why {first}' shows a failed task's last lines."
        yield f"To run the failed ones again: giveway rerun --failed {sweep_id}"


def _describe_use(story: JobStory) -> str | None:
    ran = story.get("ran")
    if not ran:
        return None
    is_sweep = bool(story["tasks"])
    text = f"{'Its tasks have' if is_sweep else 'It has'} run for {show_duration(ran)}"
    if story["attempts"] > 1:
        text += f" in {story['attempts']:,} attempts"
    if lost := story["lost"]:
        text += f", of which {show_duration(lost)} was lost to interruptions"
    if peak := story["peak_memory_mib"]:
        text += f". {'The highest' if is_sweep else 'Its'} peak memory was {show_memory(peak)}"
    return f"{text}."


def _describe_files(story: JobStory) -> Iterator[str]:
    if folder := story.get("checkpoint_dir"):
        yield f"Its checkpoint folder is {folder}"
    if output := story.get("output"):
        yield f"Its output also goes to {output}"
    if story.get("command") and story["state"] == "timed-out":
        yield f"To go on from there: giveway resume {story['id']}"


def _describe_state(job: JobStatus, now: float) -> str:
    state = job["state"]
    waiting_since = job.get("waiting_since")
    started_at = job.get("started_at")
    stop_at = job.get("stop_at")
    if job.get("ended_at") is not None:
        return f"has ended ({state})"
    if state == "waiting" and waiting_since is not None:
        return f"has been waiting for {show_duration(now - waiting_since)}"
    if state == "running" and started_at is not None:
        where = ""
        if "cards" in job:
            where = f" on {describe_cards(job['cards'], virtual=job['virtual'])}"
        return f"has been running{where} for {show_duration(now - started_at)}"
    if state == "stopping" and stop_at is not None:
        return f"is stopping, with {show_duration(stop_at - now)} of grace left"
    return f"is {state}"


def _describe_estimate(
    estimate: StartEstimateStatus | None, reason: ReasonStatus | None, now: float, verb: str
) -> str | None:
    if not estimate:
        return None
    if not estimate["place"]:
        place = ""
    elif estimate["waiting"] == 1:
        place = f"It {verb} the only job in line. "
    else:
        place = f"It {verb} {_ordinal(estimate['place'])} of {estimate['waiting']:,} in line. "
    start_at = estimate["start_at"]
    if like_jobs := estimate.get("like_jobs"):
        if start_at is None:
            return place + like_jobs["text"]
        place += f"{like_jobs['text']} "
    if start_at is None and (not place or (reason and reason["kind"] == "reserved")):
        return f"{place}There is no estimate of its start."
    if start_at is None:
        return f"{place}There is no estimate of its start, which depends on when other jobs end."
    wait = show_duration(max(start_at - now, 1))
    # The scheduler's clock may differ from the date. Rounding keeps 14:00 from being 13:59.
    clock = time.strftime("%b %d %H:%M", time.localtime(round(time.time() + start_at - now)))
    if estimate.get("rough"):
        basis = "going by the time limits of the jobs ahead of it"
        if reason and reason["kind"] in ("not-before", "reserved"):
            basis = "if GPUs are free for it then"
        return f"{place}Estimated start: very roughly in {wait} ({clock}), {basis}."
    return f"{place}Estimated start: in about {wait} ({clock}), if no job arrives or ends early."


def _ordinal(number: int) -> str:
    if number % 100 in (11, 12, 13):
        return f"{number:,}th"
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"


def _describe_cap(job: JobStatus) -> str | None:
    if job["state"] != "waiting" or not job.get("over_cap"):
        return None
    return "It is not protected, since it is beyond its team's cap on protected GPUs."


def _describe_idleness(job: JobStatus) -> str | None:
    idle = job.get("idle")
    return f"It is idle: {idle['text']}." if idle else None


def _describe_overtaking(job: JobStatus, now: float) -> str | None:
    overdue_at = job.get("overdue_at")
    if not overdue_at or overdue_at <= now:
        return None
    left = show_duration(overdue_at - now)
    return f"Smaller jobs may go past it until it becomes overdue, in {left}."


def _describe_request(job: JobStatus) -> str | None:
    if not job.get("team"):
        return None
    gpus = count_of(job["gpus"], gpu_noun(virtual=job.get("virtual", False)))
    if size_range := job.get("elastic"):
        minimum, maximum = size_range
        gpus += f" (elastic, {minimum} to {maximum})"
    if gpu_memory := job.get("gpu_memory_mib"):
        gpus += f" (allowed {show_memory(gpu_memory)} of GPU memory)"
    if job.get("tasks"):
        gpus += " a task"
    user = f"{job['user']}, " if job.get("user") else ""
    facts = [
        f"{gpus} for {user}team {job['team']}, tier {job['tier']}",
        f"checkpoint {job['checkpoint']}",
    ]
    if time_limit := job.get("time_limit"):
        facts.append(f"time limit {show_duration(time_limit)}")
    if not job.get("tasks"):
        facts.append(f"preempted {count_of(job['preemptions'], 'time')}")
    return "; ".join(facts) + "."


def _describe_devices(story: JobStory) -> str | None:
    by_pool: dict[str, list[str]] = {}
    for device in story.get("devices", ()):
        pool, _, name = device.rpartition("/")
        by_pool.setdefault(pool, []).append(name)
    if not by_pool:
        return None
    pools = [f"{', '.join(names)} of {pool}" for pool, names in by_pool.items()]
    if len(pools) > _MOST_POOLS:
        pools[_MOST_POOLS:] = [f"and those of {count_of(len(pools) - _MOST_POOLS, 'more pool')}"]
    return f"Its devices: {'; '.join(pools)}."


def _describe_last_checkpoint(job: JobStatus, now: float) -> str | None:
    saved_at = job.get("saved_at")
    if saved_at is None:
        return None
    seconds = job["save_seconds"]
    took = "" if seconds is None else f", and took {show_duration(max(seconds, 0.1))}"
    return f"Its last checkpoint was {show_duration(now - saved_at)} ago{took}."


def _print_decisions(decisions: list[DecisionStatus]) -> None:
    rows = (
        (
            time.strftime("%b %d %H:%M:%S", time.localtime(decision["at"])),
            decision["action"],
            decision["reason"]["text"],
        )
        for decision in decisions
    )
    print_table(["WHEN", "DECISION", "REASON"], rows, wrap_last=True)


def _describe_start(dry_run: DryRunStatus) -> str:
    text = f"on {describe_cards(dry_run['cards'] or [], virtual=dry_run['virtual'])}"
    if dry_run["portion"]:
        text += f" ({dry_run['portion']})"
    if dry_run["standing"]:
        text += f", {dry_run['standing']['text']}"
    return text


def _describe_victim(victim: VictimStatus) -> str:
    reason = victim["reason"]
    fate = _FATES.get(reason.get("ground") or reason["kind"], "give way")
    name = f"{victim['name']}, " if victim["name"] else ""
    return f"Job {victim['id']} ({name}{victim['user']}, {victim['tier']}) would {fate}."
