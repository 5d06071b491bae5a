"""The options that say what a GPU-hour costs."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from msgspec.structs import replace

from giveway._policy.load import load_policy
from giveway._policy.schema import Policy


def _price(text: str) -> tuple[str, float]:
    model, _, figure = text.rpartition("=")
    try:
        amount = float(figure.strip().removeprefix("$"))
    except ValueError:
        amount = math.nan
    if not 0 <= amount <= 1e9:
        raise ArgumentTypeError(f"'{text}' is not a price. Write it like 2.50, or H100=4.10")
    return model.strip() or "default", amount


def add_price(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--price", type=_price, action="append", metavar="[MODEL=]N", help="of a GPU-hour")


def add_prices(parser: ArgumentParser, policy_is_for: str) -> None:
    add_price(parser)
    parser.add_argument("--policy", type=Path, metavar="FILE", help=f"for its {policy_is_for}")


def priced_policy(arguments: Namespace) -> Policy:
    policy = load_policy(arguments.policy) if arguments.policy else Policy()
    return replace(policy, prices=policy.prices | dict(arguments.price or ()))
