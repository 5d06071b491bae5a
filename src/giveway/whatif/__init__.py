"""What would a policy do for us? `giveway simulate` and `giveway quotas`, from Python.

Only the names in `__all__` are public.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from giveway._drivers.replay.defaults import JobOverrides
from giveway._protocol.errors import UserError as InputError
from giveway._sources.files.notation import DateOrder
from giveway.whatif._comparison import Comparison, ComparisonOptions
from giveway.whatif._inputs import fleet_for, read_history, read_policies

__all__ = ["InputError", "policy_from", "simulate", "to_html"]

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Path = str | os.PathLike[str]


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
    dates: Literal["dmy", "mdy"] | None = None,
    prometheus: str | None = None,
    window: float | None = None,
) -> dict[str, Any]:
    """What `giveway simulate --json` prints. Each argument is as the option of its name."""
    if bool(history) == bool(prometheus):
        raise InputError("give either a history or the URL of a Prometheus.")
    prices = {"default": price} if isinstance(price, int | float) else price
    assumed = JobOverrides(
        _checked("tier_of", tier_of, str),
        _checked("tiers", tiers, _Amount),
        _checked("checkpoints", checkpoints, _Amount),
        seed,
    )
    question = ComparisonOptions(assumed, _checked("price", prices, _Amount), today)
    if prometheus:
        from giveway._sources.telemetry.prometheus import PrometheusAccess

        read = read_history(PrometheusAccess(prometheus), window=window)
    else:
        read = read_history(os.fspath(history or ""), _order(dates), window)
    comparison = Comparison(
        read,
        fleet_for(read, os.fspath(nodes) if nodes else None),
        read_policies(_names(policies)),
        question,
    )
    for name in comparison.names:
        comparison.run(name)
    comparison.find_smallest_fleets(sizing)
    return comparison.report()


def to_html(report: dict[str, Any]) -> str:
    """One self-contained page, of what `simulate` returned."""
    from giveway.whatif._page import render_page

    return render_page(report)


def policy_from(
    files: _Path | Sequence[_Path],
    *,
    nodes: _Path | None = None,
    dates: Literal["dmy", "mdy"] | None = None,
) -> str:
    """What `giveway quotas` prints: a policy, whose comments list what did not carry over."""
    from giveway.whatif._quotas.reading import draft_from

    return draft_from(
        _names(files), os.fspath(nodes) if nodes else None, _order(dates), None
    ).text()


def _checked(argument: str, given: object, values: Any) -> dict[str, Any]:
    try:
        found: dict[str, Any] = msgspec.convert(given or {}, dict[str, values])
    except msgspec.ValidationError as error:
        raise InputError(f"{argument} takes a dict by names: {error}.") from None
    return found


def _names(paths: _Path | Sequence[_Path]) -> list[str]:
    return [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _order(dates: str | None) -> DateOrder | None:
    if dates not in (None, *DateOrder):
        raise InputError(f"dates is 'dmy' or 'mdy', and not {dates!r}.")
    return DateOrder(dates) if dates else None
