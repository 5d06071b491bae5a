"""These options say what a GPU-hour costs."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from msgspec.structs import replace

from giveway._policy.load import load_policy
from giveway._policy.schema import Policy

_MAX_PRICE = 1e9


def add_price(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--price",
        type=_price,
        action="append",
        metavar="[MODEL=]N",
        help="the price of a GPU-hour; may be repeated for each model",
    )


def add_price_and_policy(parser: ArgumentParser, policy_help: str) -> None:
    add_price(parser)
    parser.add_argument("--policy", type=Path, metavar="FILE", help=policy_help)


def priced_policy(arguments: Namespace) -> Policy:
    """Return the policy of `--policy`, or the default one, with `--price` laid over its prices."""
    policy = load_policy(arguments.policy) if arguments.policy else Policy()
    return replace(policy, prices=policy.prices | dict(arguments.price or ()))


def _price(text: str) -> tuple[str, float]:
    model, _, figure = text.rpartition("=")
    try:
        amount = float(figure.strip().removeprefix("$"))
    except ValueError:
        amount = math.nan
    if not 0 <= amount <= _MAX_PRICE:
        raise ArgumentTypeError(f"'{text}' is not a price. Write it like 2.50, or H100=4.10")
    return model.strip() or "default", amount
