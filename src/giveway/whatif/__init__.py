"""This package is `giveway simulate` and `giveway quotas`, for use from Python.

It replays a history of jobs to show what a policy would have done. Only the names in `__all__` are
public.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from giveway._drivers.replay.defaults import JobOverrides
from giveway._protocol.errors import UserError as InputError
from giveway._sources.files.notation import DateOrder
from giveway.whatif._comparison import Comparison, ComparisonOptions
from giveway.whatif._inputs import fleet_for, read_history, read_measured_sacct, read_policies

__all__ = ["InputError", "policy_from", "simulate", "to_html"]

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Path = str | os.PathLike[str]

# Some modules are imported only when they are needed, since their libraries are slow to load.


def simulate(
    history: _Path | None = None,
    *,
    nodes: _Path | None = None,
    policies: _Path | Sequence[_Path] = (),
    tier_of: Mapping[str, str] | None = None,
    tiers: Mapping[str, float] | None = None,
    checkpoints: Mapping[str, float] | None = None,
    seed: int = 0,
    price: float | Mapping[str, float] | None = None,
    today: str | None = None,
    sizing: bool | None = None,
    dates: Literal["dmy", "mdy", "ymd"] | None = None,
    prometheus: str | None = None,
    window: float | None = None,
    compare_slurm: bool | None = None,
) -> dict[str, Any]:
    """Replay a history, and return the report that `giveway simulate --json` prints.

    Each argument means what the command's option of the same name does. Bad input raises
    InputError.
    """
    if not (history or prometheus):
        raise InputError("give either a history or the URL of a Prometheus.")
    overrides = JobOverrides(
        tier_of=_checked_dict("tier_of", tier_of, str),
        tiers=_checked_dict("tiers", tiers, _Amount),
        checkpoints=_checked_dict("checkpoints", checkpoints, _Amount),
        seed=seed,
    )
    prices = {"default": price} if isinstance(price, int | float) else price
    options = ComparisonOptions(
        overrides, _checked_dict("price", prices, _Amount), today, compare_slurm=compare_slurm
    )

    if prometheus:
        from giveway._sources.telemetry.prometheus import PrometheusAccess

        access = PrometheusAccess(prometheus)
        if history:
            past_jobs = read_measured_sacct(
                os.fspath(history), access, _optional_name(nodes), _date_order(dates), window
            )
        else:
            past_jobs = read_history(access, window=window)
    else:
        past_jobs = read_history(os.fspath(history or ""), _date_order(dates), window)
    fleet = fleet_for(past_jobs, _optional_name(nodes))

    comparison = Comparison(past_jobs, fleet, read_policies(_file_names(policies)), options)
    for name in comparison.names:
        comparison.run(name)
    comparison.find_smallest_fleets(sizing)
    return comparison.report()


def to_html(report: dict[str, Any]) -> str:
    """Return a report from `simulate` as one self-contained web page."""
    from giveway.whatif._page import render_page

    return render_page(report)


def policy_from(
    files: _Path | Sequence[_Path],
    *,
    nodes: _Path | None = None,
    dates: Literal["dmy", "mdy", "ymd"] | None = None,
) -> str:
    """Turn another scheduler's quotas, or a history, into a policy, as `giveway quotas` does.

    The result is YAML, whose comments list what could not be carried over.
    """
    from giveway.whatif._quotas.reading import draft_from

    draft = draft_from(_file_names(files), _optional_name(nodes), _date_order(dates), None)
    return draft.text()


def _checked_dict(argument: str, given: object, value_type: Any) -> dict[str, Any]:
    try:
        checked: dict[str, Any] = msgspec.convert(given or {}, dict[str, value_type])
    except msgspec.ValidationError as error:
        raise InputError(f"{argument} must be a dict whose keys are names: {error}.") from None
    return checked


def _file_names(paths: _Path | Sequence[_Path]) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    return [os.fspath(path) for path in paths]


def _optional_name(path: _Path | None) -> str | None:
    return os.fspath(path) if path else None


def _date_order(dates: str | None) -> DateOrder | None:
    if dates not in (None, *DateOrder):
        raise InputError(f"dates must be 'dmy', 'mdy' or 'ymd', not {dates!r}.")
    return DateOrder(dates) if dates else None
