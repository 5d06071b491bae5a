"""This module sums up an audit's report in words, for both the terminal and the page."""

from collections.abc import Iterator

from giveway._policy.prices import HOURS_IN_A_MONTH
from giveway._protocol.units import count_of, show_duration, show_money
from giveway._service.reports import Report


def gpus(amount: float) -> str:
    """Show an amount from a report, as in `2.86 GPUs`."""
    return count_of(round(amount, 2), "GPU")


def headline(report: Report) -> str:
    """Return the audit's result in one sentence."""
    wasted = report["wasted"]
    fleet_size = gpus(report["fleet"]["gpus"])
    if not wasted["findings"]:
        unknown = report["use_unknown"]["gpus"]
        reservation = f", but the use of {unknown:,g} is unknown" if unknown else ""
        return f"No waste was found among {fleet_size}{reservation}."
    cost = show_money(wasted["monthly_cost"], report["currency"])
    assumption = ", at an assumed price" if wasted["price_assumed"] else ""
    return (
        f"{round(wasted['gpus'], 2):,g} of {fleet_size} are wasted: "
        f"{cost} a month if that lasts{assumption}."
    )


def caveats(report: Report) -> list[str]:
    """Return what a reader has to know before trusting the sums."""
    notes = [note[0].upper() + note[1:] for note in report["notes"]]
    return [*_about_telemetry(report), *_about_sums(report), *notes]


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
    if unknown := report["use_unknown"]["gpus"]:
        advice = " Give --prometheus or --dcgm." if report["telemetry"] == "none" else ""
        yield (
            f"The use of {unknown:,g} of the {gpus(report['held']['gpus'])} held is unknown, "
            f"so idleness among them is not counted.{advice}"
        )


def _about_sums(report: Report) -> Iterator[str]:
    if report["assumed_price"]:
        price = show_money(report["assumed_price"], report["currency"])
        models = ", ".join(model or "GPUs of unknown model" for model in report["assumed_for"])
        # The terminal and the page know this footnote by its first two words.
        yield (
            f"The price of {price} a GPU-hour is assumed for {models}. "
            "Give yours with --price or --policy."
        )
    if report["findings"]:
        yield f"A month is {HOURS_IN_A_MONTH} hours. No GPU is counted twice."
    if report["misdirected"]["findings"]:
        yield "GPUs that run lower-priority jobs are not wasted, so they are left out of the total."
