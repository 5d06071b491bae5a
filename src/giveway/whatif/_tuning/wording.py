"""This module puts a search's results into words, for the terminal, the page and the policy file.

It works from the report's plain data, so a report that was saved as JSON can be shown again.
"""

from collections.abc import Iterator
from pathlib import PurePath

from giveway._protocol.units import count_of, show_duration
from giveway.whatif._changes import NOTICEABLE_SECONDS
from giveway.whatif._losers import Report
from giveway.whatif._tuning.changes import show_value
from giveway.whatif._tuning.judging import Gain
from giveway.whatif._tuning.report import SearchEnd, Verdict

YOUR_POLICY = "your policy"
UNPROVEN_TITLE = "Promising, but unproven, and so not changed"
VARIANT_DEFINITION = (
    "A variant of the history has the same jobs at slightly different times, which shows how much "
    "of a gain is chance."
)

_MAX_TEAMS_LISTED = 5
_FIGURES = {
    "mean_delay_s": "mean delay",
    "redone_work_pct": "work redone",
    "protected_mean_s": "protected jobs' mean delay",
    "protected_longest_s": "protected jobs' longest delay",
    "guarantee_wait_mean_s": "mean guarantee wait",
    "guarantee_wait_p99_s": "99th percentile of guarantee waits",
    "upper_tiers_mean_s": "upper tiers' mean delay",
    "mean_by_gpus_s": "mean delay weighted by GPUs",
    "longest_delay_s": "longest delay",
    "deadlines_missed": "deadlines missed",
    "unfinished": "jobs that never finish",
}
_DOUBTS_OF_A_GAIN = {
    Gain.NONE: "That is no gain worth having.",
    Gain.CHANCE: "That may be chance.",
    Gain.ONE_WINDOW: "Nearly all of that came from one quarter of the jobs.",
}


def describe_verdict(tuning: Report) -> str:
    verdict = tuning["verdict"]
    cut_short = "ran out of time" if tuning["ended_by"] == SearchEnd.TIME else "was stopped"
    if verdict == Verdict.NOTHING_BETTER:
        if tuning["ended_by"] == SearchEnd.FINISHED:
            return "The search found no policy that is clearly better than yours."
        return (
            f"The search {cut_short} before it had found a policy that is clearly better than "
            "yours. There may still be one."
        )
    if verdict == Verdict.UNPROVEN:
        text = (
            f"The search {cut_short} before it had proven any change, so it made none. The most "
            f"promising, which is unproven, is '{tuning['unproven']['title']}'."
        )
        if check := tuning["check"]:
            doubt = _DOUBTS_OF_A_GAIN.get(check["gain"], "That is more than chance.")
            text += f" {_describe_rest(check)} {doubt}{_describe_harm(check)}"
        return text + _describe_time_wanted(tuning, "it")
    found = f"The search chose {count_of(len(tuning['changes']), 'change')} to your policy"
    if verdict == Verdict.UNCHECKED:
        return (
            f"{found}, but was stopped before it had checked the choice on the rest of the "
            "history. Do not rely on it."
        )
    check = tuning["check"]
    result = f"{_describe_rest(check)} {_describe_redone(check)}"
    if verdict == Verdict.HELD:
        return f"{found}, and the gain held. {result}"
    if verdict == Verdict.UNCLEAR:
        return f"{found}, but the gain is not proven. {result} That gain may be chance."
    fault = "the gain did not hold" if check["gain"] == Gain.NONE else "something else got worse"
    return f"{found}, but {fault}, so keep your own. {result}{_describe_harm(check)}"


def _describe_rest(check: Report) -> str:
    return f"On the part of the history that the search did not see, {_describe_delay(check)}"


def _describe_redone(check: Report) -> str:
    before, after = (f"{check[side]['redone_work_pct']:.2f}%" for side in ("before", "after"))
    change = f"stayed at {before}" if before == after else f"went from {before} to {after}"
    return f"Work redone {change}."


def _describe_harm(compared: Report) -> str:
    return f" Worse than allowed: {_describe_worse(compared)}." if compared["worse"] else ""


def _describe_time_wanted(tuning: Report, what: str) -> str:
    seconds = tuning["time_wanted_s"]
    return f" On this machine, --tune-for {seconds // 60}m should settle {what}." if seconds else ""


def describe_method(tuning: Report) -> str:
    first, rest = tuning["first_part"], tuning["rest"]
    tried = tuning["policies_tried"]
    text = (
        f"It tried {tried:,} {'policy' if tried == 1 else 'policies'} in "
        f"{count_of(tuning['replays'], 'replay')} of the first {_describe_part(first)}, and kept "
        f"the other {_describe_part(rest)} for the check."
    )
    if tuning["ended_by"] == SearchEnd.TIME:
        text += " Its time ran out, so a longer --tune-for may find more."
        if tuning["verdict"] == Verdict.UNPROVEN:
            return text
        return text + _describe_time_wanted(tuning, "the changes that were left")
    if tuning["ended_by"] == SearchEnd.INTERRUPT:
        return f"{text} It was interrupted, and kept the best that it had proven by then."
    return text


def describe_key(key: Report) -> str:
    return f"{key['key']}: {show_value(key['after'])} (was {show_value(key['before'])})"


def describe_reason(trial: Report) -> str:
    """Say what a change that was chosen does, and what it earned."""
    return f"{trial['effect']} {_describe_trial(trial)}"


def describe_rejection(trial: Report) -> str:
    reason = _DOUBTS_OF_A_GAIN.get(trial["gain"])
    if trial["worse"] and trial["gain"] != Gain.NONE:
        reason = f"But it made these worse than under your policy: {list_figures(trial['worse'])}."
    return f"{trial['title']}. {_describe_trial(trial)} {reason}"


def describe_unproven(trial: Report) -> str:
    keys = "; ".join(map(describe_key, trial["keys"]))
    return (
        f"{keys}. {describe_reason(trial)} It was picked for that, so expect less."
        f"{_describe_harm(trial)}"
    )


def checked_policy(tuning: Report) -> str:
    """Return a word for what was compared with the user's policy on the rest of the history."""
    return "unproven" if tuning["verdict"] == Verdict.UNPROVEN else "chosen"


def describe_check(check: Report) -> str:
    before, after = map(show_duration, check["mean_delays_s"][0])
    return (
        f"These are means over {check['variants']} variants. On the jobs exactly as recorded, the "
        f"mean delay went from {before} to {after}. {_describe_losers(check)}"
    )


def _describe_losers(check: Report) -> str:
    added = {team: each["after_s"] - each["before_s"] for team, each in check["by_team"].items()}
    losers = [team for team in added if added[team] > NOTICEABLE_SECONDS]
    if not losers:
        return "No team's mean delay grew by more than a minute."
    losers.sort(key=lambda team: -added[team])
    listed = [f"{team} (by {show_duration(added[team])})" for team in losers[:_MAX_TEAMS_LISTED]]
    if unlisted := len(losers) - len(listed):
        listed.append(f"and {unlisted:,} more")
    return f"These teams' mean delays grew: {', '.join(listed)}."


def describe_trade_off(tuning: Report) -> str:
    return (
        "The table has your policy, any chosen one, and those that no other beat on both delay "
        f"and work redone. Each figure is from {count_of(tuning['trade_off_variants'], 'replay')} "
        "of the first part, so small differences are chance."
    )


def key_rows(trial: Report) -> Iterator[list[str]]:
    for key in trial["keys"]:
        yield [key["key"], show_value(key["before"]), show_value(key["after"])]


def check_rows(check: Report) -> Iterator[list[str]]:
    """Yield each figure's title, its value before and after, and a remark."""
    for key, title in _FIGURES.items():
        values = (check["before"][key], check["after"][key])
        if any(values) or key in ("mean_delay_s", "redone_work_pct"):
            cells = (_show_figure(key, value) for value in values)
            yield [title[0].upper() + title[1:], *cells, "worse" if key in check["worse"] else ""]


def trade_off_rows(tuning: Report) -> Iterator[list[str]]:
    """Yield the title, mean delay, redone work and a remark, for the policies that matter."""
    for point in tuning["trade_off"]:
        if point["is_on_front"] or point["is_chosen"] or not point["changes"]:
            figures = (_show_figure(key, point[key]) for key in ("mean_delay_s", "redone_work_pct"))
            remark = f"worse: {list_figures(point['worse'])}" if point["worse"] else ""
            yield [title_of(point), *figures, "chosen" if point["is_chosen"] else remark]


def title_of(point: Report) -> str:
    return ", ".join(point["changes"]) or YOUR_POLICY


def list_figures(keys: list[str]) -> str:
    return ", ".join(_FIGURES[key] for key in keys)


def file_comment(report: Report) -> Iterator[str]:
    """Yield the paragraphs with which the policy file begins."""
    tuning = report["tuning"]
    history = PurePath(report["history"]["source"]).name
    gpus = count_of(report["fleet"]["gpus"], "GPU")
    yield f"Written by 'giveway simulate --tune', from {history} on {gpus}."
    yield describe_verdict(tuning)
    yield describe_method(tuning)
    yield from tuning["notes"]
    yield ""
    yield "What changed, and why:" if tuning["changes"] else "Nothing below was changed."
    for trial in tuning["changes"]:
        yield from (f"- {describe_key(key)}" for key in trial["keys"])
        yield f"  {describe_reason(trial)}"
    if tuning["unproven"]:
        yield f"{UNPROVEN_TITLE}: {describe_unproven(tuning['unproven'])}"


def _describe_part(part: Report) -> str:
    since, until = part["period_s"]
    return f"{show_duration(until - since)} ({count_of(part['jobs'], 'job')})"


def _describe_trial(trial: Report) -> str:
    return f"Over {trial['variants']} variants of the first part, {_describe_delay(trial)}"


def _describe_delay(compared: Report) -> str:
    before, after = (compared[side]["mean_delay_s"] for side in ("before", "after"))
    text = f"the mean delay went {_describe_figure('mean_delay_s', compared)}"
    return f"{text} ({after / before - 1:+.0%})." if before else f"{text}."


def _describe_worse(compared: Report) -> str:
    keys = compared["worse"]
    return "; ".join(f"{_FIGURES[key]}, {_describe_figure(key, compared)}" for key in keys)


def _describe_figure(key: str, compared: Report) -> str:
    before, after = (_show_figure(key, compared[side][key]) for side in ("before", "after"))
    return f"from {before} to {after}"


def _show_figure(key: str, value: float) -> str:
    if key.endswith("_s"):
        return show_duration(value)
    return f"{value:.2f}%" if key.endswith("_pct") else f"{value:,.1f}"
