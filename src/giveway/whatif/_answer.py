"""This module gives a report's answer in a sentence and in money, for the top of its page."""

from giveway._model.doubts import Figure, doubts_in, is_doubted
from giveway._policy.prices import HOURS_IN_A_MONTH
from giveway._protocol.units import count_of, show_duration, show_money, show_price
from giveway.whatif._losers import Report
from giveway.whatif._schedulers import policy_name
from giveway.whatif._wording import describe_pooled_savings


def trusted_policies(report: Report) -> list[str]:
    """Return the policies whose gain is not in doubt, with the shortest mean delay first."""
    doubts = doubts_in(report)
    means = {name: changes["all"]["mean_after_s"] for name, changes in report["changes"].items()}
    trusted = [
        name
        for name, mean in means.items()
        if mean is not None and not is_doubted(doubts, Figure.GAIN, name)
    ]
    return sorted(trusted, key=means.__getitem__)


def trusted_saving(report: Report, name: str) -> Report | None:
    """Return a policy's smallest fleet, if that saves money and the saving is not in doubt."""
    smallest: Report | None = report["smallest_fleet"].get(name)
    is_trusted = not is_doubted(doubts_in(report), Figure.SAVING, name)
    return smallest if smallest and smallest["spare_gpus"] and is_trusted else None


def price_of_spare(report: Report, smallest: Report) -> str:
    """Name the mean price of the spare GPUs, which in a mixed fleet is not that of all."""
    hourly = smallest["yearly_saving"] / smallest["spare_gpus"] / (12 * HOURS_IN_A_MONTH)
    assumed = "an assumed " if report["fleet"]["price_assumed"] else ""
    return f"{assumed}{show_price(hourly, report['currency'])} a GPU-hour"


def headline(report: Report) -> str:
    if not report["changes"]:
        return _describe_one_replay(report["results"][0])
    if not (trusted := trusted_policies(report)):
        return "What Giveway would change cannot be told from this replay."
    name = trusted[0]
    overall = report["changes"][name]["all"]
    delay = f"{policy_name(name)} would {_change_of_delay(overall)}"
    assumption = ", at an assumed price" if report["fleet"]["price_assumed"] else ""
    if smallest := trusted_saving(report, name):
        saving = show_money(smallest["yearly_saving"], report["currency"])
        # A reader who stops at the headline must not credit Giveway with what pooling alone saves.
        pooled = f" {describe_pooled_savings(smallest)}" if smallest["spare_when_pooled"] else ""
        return (
            f"{delay}, or match today's delays with {count_of(smallest['spare_gpus'], 'GPU')} "
            f"fewer and save {saving} a year{assumption}.{pooled}"
        )
    after, before = (_cost_of_lost_time(report, each) for each in (name, report["today"]))
    if after is None or before is None or after == before:
        return f"{delay}."
    return (
        f"{delay}. GPUs that redo work, or sit idle while jobs wait, would cost {after} in this "
        f"period, against {before} today{assumption}."
    )


def _describe_one_replay(result: Report) -> str:
    finished = f"Under {result['scheduler']}, {result['finished']:,} of "
    finished += f"{count_of(result['jobs'], 'job')} finished"
    if not result["delay_s"]:
        return f"{finished}."
    return f"{finished}, with a mean delay of {show_duration(result['delay_s']['mean'])}."


def _change_of_delay(overall: Report) -> str:
    before, after = overall["mean_before_s"], overall["mean_after_s"]
    if show_duration(before) == show_duration(after):
        return f"leave the mean delay at {show_duration(after)}"
    verb = "cut" if after < before else "raise"
    return f"{verb} the mean delay from {show_duration(before)} to {show_duration(after)}"


def _cost_of_lost_time(report: Report, scheduler: str) -> str | None:
    """Return None unless both parts are known, since half of the sum would flatter one side."""
    [cost] = (each["cost"] for each in report["results"] if each["scheduler"] == scheduler)
    if cost["idle_while_waiting"] is None or cost["redone"] is None:
        return None
    return show_money(cost["idle_while_waiting"] + cost["redone"], report["currency"])
