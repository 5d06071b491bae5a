"""This module turns what `scontrol show reservation` prints into a policy's reservations."""

from datetime import datetime

from giveway._protocol.quoting import quoted
from giveway._slurm.hostlist import expand_hostlist
from giveway._slurm.tres import gpus_by_model, parse_amounts
from giveway.whatif._quotas.draft import Draft, Settings, as_duration, by_model, check_size
from giveway.whatif._quotas.slurm_dump import Row

RESERVATIONS_COMMAND = "SLURM_TIME_FORMAT=%FT%T%z scontrol -o show reservation"
_REPEATS = {"DAILY": "daily", "WEEKDAY": "weekdays", "WEEKLY": "weekly"}
_OTHER_REPEATS = {"HOURLY", "WEEKEND", "TIME_FLOAT"}
_CARRIED_FLAGS = {"MAINT", "MAGNETIC", "IGNORE_JOBS", "SPEC_NODES", "ALL_NODES", *_REPEATS}
_NOT_CARRIED = ("Licenses", "BurstBuffer", "Features", "MaxStartDelay", "Comment")


def add_reservations(rows: list[Row], draft: Draft) -> None:
    check_size(reservations=len(rows))
    draft.sources.append("Slurm's reservations")
    for row in rows:
        name = row["ReservationName"]
        if missing := {"StartTime", "EndTime", "Nodes", "Accounts"} - row.keys():
            raise ValueError(f"the reservation {quoted(name)} is cut short: no {min(missing)}.")
        if entry := _entry_of(row, draft):
            draft.reservations[name] = entry


def _entry_of(row: Row, draft: Draft) -> Settings | None:
    name = row["ReservationName"]
    flags = set(filter(None, row.get("Flags", "").split(",")))
    team = None if "MAINT" in flags else row["Accounts"]
    if problem := _why_it_has_no_entry(row, flags, team):
        draft.drop(f"a reservation {problem}", name)
        return None
    for flag in sorted(flags - _CARRIED_FLAGS):
        draft.drop(f"a reservation's flag {flag}", name)
    for field in _NOT_CARRIED:
        if row.get(field):
            draft.drop(f"a reservation's {field}", name)

    start, end = _moment(row["StartTime"]), _moment(row["EndTime"])
    repeat = next((_REPEATS[flag] for flag in _REPEATS if flag in flags), None)
    if repeat:
        draft.drop("the zone in which a reservation repeats, which time_zone can name", name)
    gpus = gpus_by_model(parse_amounts(row.get("TRES", "")))
    if "" in gpus and sum(gpus.values()) == 2 * gpus[""]:
        del gpus[""]  # Slurm lists the same GPUs twice: in all, and by model.
    # A team's entry has to say what it gets, and maintenance that names nothing takes everything.
    takes_everything = "ALL_NODES" in flags and not team
    takes_any_gpus = gpus and "SPEC_NODES" not in flags
    return {
        "team": team,
        "gpus": gpus.get("") or by_model(gpus) or None,
        "nodes": None if takes_everything or takes_any_gpus else expand_hostlist(row["Nodes"]),
        "start": start.isoformat(),
        "duration": as_duration((end - start).total_seconds()),
        "repeat": repeat,
        "lend": False if team else None,
    }


def _why_it_has_no_entry(row: Row, flags: set[str], team: str | None) -> str | None:
    if not row["Nodes"]:
        return "that has no nodes"
    if flags & _OTHER_REPEATS:
        return f"that is {min(flags & _OTHER_REPEATS)}"
    if "CoreIDs" in row and "gres/gpu" not in row.get("TRES", ""):
        return "of only some cores"
    if team is not None:
        others = any(row.get(key) for key in ("Users", "Groups", "QOS", "AllowedPartitions"))
        if others or not team or "," in team or team.startswith("-"):
            return "that is not for just one account"
    return None


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise ValueError(
            f"a reservation's time, {quoted(text)}, is not a date with a zone. "
            f"Save them with: {RESERVATIONS_COMMAND}"
        )
    return moment
