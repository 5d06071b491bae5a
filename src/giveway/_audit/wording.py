"""This module sums up an audit's report in words, for both the terminal and the page."""

from collections.abc import Iterator
from datetime import UTC, datetime

from giveway._audit.findings.finding import FindingKind
from giveway._model.doubts import Figure, doubts_in, is_doubted
from giveway._policy.prices import HOURS_IN_A_MONTH
from giveway._protocol.units import count_of, show_duration, show_money, show_price
from giveway._service.reports import Report

TOTAL = "Total waste"
OUTSIDE_THE_TOTAL = "(not in the total)"

_UNKNOWN_MODEL = "GPUs of unknown model"


def gpus(amount: float) -> str:
    """Show an amount from a report, as in `2.86 GPUs`."""
    return count_of(round(amount, 2), "GPU")


def cost(sum_of_gpus: Report, currency: str) -> str:
    """Show a monthly cost. An asterisk marks one that rests on an assumed price."""
    if sum_of_gpus["monthly_cost"] is None:
        return "unknown"
    amount = show_money(sum_of_gpus["monthly_cost"], currency)
    return f"{amount}*" if sum_of_gpus["price_assumed"] else amount


def headline(report: Report) -> str:
    """Return the audit's result in one sentence."""
    doubts = doubts_in(report)
    wasted = report["wasted"]
    fleet_size = gpus(report["fleet"]["gpus"])
    if is_doubted(doubts, Figure.COST):
        return "How many GPUs there are, and so how many are wasted, cannot be told."
    if not report["fleet"]["gpus"]:
        return "What is wasted now cannot be told without the nodes and the queue."
    is_incomplete = is_doubted(doubts, Figure.WASTE)
    if not wasted["findings"]:
        if is_incomplete:
            return f"Whether any of {fleet_size} is wasted cannot be told."
        return f"No waste was found among {fleet_size}."
    # Each finding stands whatever else was not seen, so their sum is a lower bound.
    bound = "At least " if is_incomplete else ""
    amount = show_money(wasted["monthly_cost"], report["currency"])
    assumption = ", at an assumed price" if wasted["price_assumed"] else ""
    return (
        f"{bound}{round(wasted['gpus'], 2):,g} of {fleet_size} are wasted: "
        f"{amount} a month if that lasts{assumption}."
    )


def kinds_of_waste(report: Report) -> list[Report]:
    """Return the kinds of finding that sum to the headline, with the costliest first."""
    found = [kind for kind in report["kinds"] if kind["findings"] and _is_waste(kind)]
    return sorted(found, key=lambda kind: (-(kind["monthly_cost"] or 0), -kind["gpus"]))


def kinds_outside_the_total(report: Report) -> list[Report]:
    return [kind for kind in report["kinds"] if kind["findings"] and not _is_waste(kind)]


def _is_waste(kind: Report) -> bool:
    return bool(kind["kind"] != FindingKind.INVERTED)


def describe_kind(kind: Report, currency: str) -> str:
    """Sum up the findings of one kind, as in `3 findings: 4 GPUs, $8,760 a month`."""
    text = f"{count_of(kind['findings'], 'finding')}: {gpus(kind['gpus'])}"
    if kind["monthly_cost"] is not None:
        text += f", {cost(kind, currency)} a month"
    return text if _is_waste(kind) else f"{text} {OUTSIDE_THE_TOTAL}"


def subject(finding: Report) -> str:
    """Name what a finding is about. A node has no team."""
    team = f", team {finding['team']}" if finding["team"] else ""
    return f"{finding['subject']}{team}"


def hours(past_sum: Report) -> str:
    """Show the GPU-hours of a sum over a past period."""
    amount = past_sum["gpu_hours"]
    if amount is None:
        return ""
    return f"{amount:,.0f}" if amount >= 100 else f"{round(amount, 2):g}"


def past_cost(past_sum: Report, currency: str) -> str:
    """Show the cost of a sum over a past period, with its bound if it is a whole kind's."""
    if past_sum["cost"] is None:
        return "not measured" if past_sum.get("bound") else "not priced"
    amount = show_money(past_sum["cost"], currency) + "*" * past_sum["price_assumed"]
    return f"{past_sum['bound']} {amount}" if past_sum.get("bound") and past_sum["cost"] else amount


def past_headline(past: Report, currency: str) -> str:
    since, until = (datetime.fromtimestamp(past[key], UTC) for key in ("since", "until"))
    return (
        f"From {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M} UTC, "
        f"{count_of(past['runs'], 'run')} held {hours(past['held'])} GPU-hours, which cost "
        f"{past_cost(past['held'], currency)}."
    )


def describe_prices(report: Report) -> str:
    """Say which of the user's prices the sums rest on, or return "" if none."""
    stated = [each for each in report["prices"] if not each["assumed"]]
    if not stated:
        return ""
    currency = report["currency"]
    if stated == report["prices"] and len({each["price"] for each in stated}) == 1:
        return f"A GPU-hour costs {show_price(stated[0]['price'], currency)}, as stated."
    listed = "; ".join(
        f"{show_price(each['price'], currency)} for {each['model'] or _UNKNOWN_MODEL}"
        for each in stated
    )
    return f"As stated, a GPU-hour costs {listed}."


def price_footnote(report: Report) -> str | None:
    """Return what the asterisk after a cost means, if any cost has one."""
    if not report["assumed_price"]:
        return None
    price = show_money(report["assumed_price"], report["currency"])
    models = ", ".join(model or _UNKNOWN_MODEL for model in report["assumed_for"])
    return (
        f"* The price of {price} a GPU-hour is assumed for {models}. "
        "Give yours with --price or --policy."
    )


def caveats(report: Report) -> list[str]:
    """Return what a reader has to know before trusting the sums, besides the doubts."""
    shown = {doubt.text for doubt in doubts_in(report)}
    notes = [note[0].upper() + note[1:] for note in report["notes"] if note not in shown]
    return [*_about_telemetry(report), *_about_sums(report), *_about_the_past(report), *notes]


def _about_telemetry(report: Report) -> Iterator[str]:
    if report["telemetry"] == "history":
        yield (
            f"Running jobs were measured over up to {show_duration(report['window'])}. That "
            f"history accounts for {gpus(report['wasted_by_history']['gpus'])} of the waste. "
            "The rest is from a snapshot of one moment."
        )
    elif report["telemetry"] == "snapshot":
        yield (
            "This is a snapshot, not an average: a job that is idle now may be busy in a minute. "
            "Give --prometheus for history."
        )


def _about_the_past(report: Report) -> Iterator[str]:
    past = report.get("past")
    if not past:
        return
    yield "Sums over the past period are not rates, and are no part of the monthly figures."
    if past["measured"]["gpu_hours"]:
        yield (
            f"Telemetry tells whether jobs were idle for {hours(past['measured'])} of the "
            f"{hours(past['held'])} GPU-hours held. No idle hour is also counted as lost."
        )
    found = {kind["bound"] for kind in past["kinds"] if kind["runs"]}
    if "at most" in found:
        yield (
            "Lost work is all of each run that was cut short. A job that checkpoints loses less, "
            "which sacct cannot know."
        )
    if None in found:
        yield (
            "Slurm frees a job's GPUs when it ends, so a long time limit costs nothing by itself. "
            "It is priced only where it keeps a waiting job off free GPUs now."
        )


def _about_sums(report: Report) -> Iterator[str]:
    if report["findings"]:
        yield f"A month is {HOURS_IN_A_MONTH} hours. No GPU is counted twice. Figures are rounded."
    if report["misdirected"]["findings"]:
        yield "GPUs that run lower-priority jobs are not wasted, so they are left out of the total."
