"""Putting a forecast into words."""

import time

from giveway._cli.printing.follower import JobReport, where
from giveway._cli.printing.output import plain
from giveway._protocol.units import show_duration

_AT_ONCE = 1.0
_FATES = {"resized": "shrink", "consolidation": "move to other GPUs"}


def _when(start_at: float, now: float) -> str:
    clock = time.strftime("%b %d %H:%M", time.localtime(start_at))
    return f"in about {show_duration(max(start_at - now, 1))} ({clock})"


def print_outlook(outlook: JobReport | None, now: float) -> None:
    if not outlook:
        return
    place = f"Place in line: {outlook['place']} of {outlook['waiting']}. " * bool(outlook["place"])
    if outlook["start_at"] is None:
        print(f"{place}Its start cannot be told: that depends on when other jobs end.")
        return
    print(
        f"{place}Estimated start: {_when(outlook['start_at'], now)}, "
        "if no job arrives or ends early."
    )


def _seat(reply: JobReport) -> str:
    return where(reply) + (f" ({reply['portion']})" if reply["portion"] else "")


def print_dry_run(reply: JobReport) -> None:
    outlook, now = reply["outlook"], reply["now"]
    if outlook["start_at"] is not None and outlook["start_at"] - now < _AT_ONCE:
        print(f"It would start at once on {_seat(reply)}, {reply['standing']['text']}.")
    else:
        print(plain(f"It would wait: {reply['reason']['text']}."))
        print_outlook(outlook, now)
        if reply["standing"]:
            print(plain(f"It would run on {_seat(reply)}, {reply['standing']['text']}."))
    for job in outlook["giving_way"]:
        reason = job["reason"]
        fate = _FATES.get(reason.get("ground") or reason["kind"], "give way")
        name = f"{job['name']}, " if job["name"] else ""
        print(plain(f"Job {job['id']} ({name}{job['user']}, {job['tier']}) would {fate}."))
    print("Nothing was submitted.")
