"""What the terminal and the page both say of an audit."""

from giveway._policy.prices import HOURS_IN_A_MONTH
from giveway._protocol.units import count_of, show_duration, show_money
from giveway._service.reports import Report


def gpus(amount: float) -> str:
    return count_of(round(amount, 2), "GPU")


def headline(report: Report) -> str:
    wasted, fleet = report["wasted"], report["fleet"]
    if not wasted["findings"]:
        unknown = report["use_unknown"]["gpus"]
        but = f", but the use of {unknown:,g} is unknown" if unknown else ""
        return f"No waste was found among {gpus(fleet['gpus'])}{but}."
    cost = show_money(wasted["monthly_cost"], report["currency"])
    assumed = ", at an assumed price" * wasted["price_assumed"]
    return (
        f"{round(wasted['gpus'], 2):,g} of {gpus(fleet['gpus'])} are wasted: "
        f"{cost} a month if that lasts{assumed}."
    )


def caveats(report: Report) -> list[str]:
    """What a reader has to know before trusting the sums."""
    said, currency = [], report["currency"]
    if report["telemetry"] == "history":
        firm = report["wasted_by_history"]
        said.append(
            f"Running jobs were measured over up to {show_duration(report['window'])}. "
            f"{gpus(firm['gpus'])} of the waste rest on that. The rest is a snapshot of one moment."
        )
    elif report["telemetry"] == "snapshot":
        said.append(
            "This is a snapshot, not an average: a job that is idle now may be busy in a minute. "
            "Give --prometheus for history."
        )
    if unknown := report["use_unknown"]["gpus"]:
        mend = " Give --prometheus or --dcgm." * (report["telemetry"] == "none")
        said.append(
            f"The use of {unknown:,g} of the {gpus(report['held']['gpus'])} held is unknown, "
            f"so idleness among them is not counted.{mend}"
        )
    if report["assumed_price"]:
        models = ", ".join(model or "GPUs of unknown model" for model in report["assumed_for"])
        said.append(
            f"The price of {show_money(report['assumed_price'], currency)} a GPU-hour is "
            f"assumed, for {models}. Give yours with --price or --policy."
        )
    if report["findings"]:
        said.append(f"A month is {HOURS_IN_A_MONTH} hours. No GPU is counted twice.")
    if report["misdirected"]["findings"]:
        said.append(
            "GPUs that do less important work are not wasted, and are left out of the total."
        )
    return [*said, *(note[0].upper() + note[1:] for note in report["notes"])]
