"""This module reads the options for a server that `giveway run` starts."""

import os
from argparse import ArgumentTypeError
from typing import Any, TypedDict

import msgspec

from giveway._cli.options.sinks import sinks_of
from giveway._cli.options.values import whole_number
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home
from giveway._protocol.run_files import read_json

virtual_gpu_count = whole_number(1, 1024)


class _Stored(TypedDict, total=False):
    """This is what the last `giveway serve` left in the state folder."""

    virtual_gpus: int | None
    policy: str | None
    database: str | None
    webhook: str | None
    dashboard: tuple[str, int] | None
    dashboard_host: list[str] | None
    metrics: tuple[str, int] | None


def remembered_options(home: Home) -> dict[str, Any]:
    try:
        remembered = read_json(str(home.options))
    except OSError:
        return {}  # The folder is another user's, which is explained when it is locked.
    if not os.path.lexists(home.options):
        return {}
    try:
        msgspec.convert(remembered, _Stored)
    except msgspec.ValidationError:
        raise UserError(
            f"{home.options} is damaged, so the policy and other options of the last server are "
            "unknown. Start one with 'giveway serve', or remove the file to use the defaults."
        ) from None
    return remembered or {}


def automatic_virtual_gpus(remembered: dict[str, Any]) -> int | None:
    if text := os.environ.get("GIVEWAY_VIRTUAL_GPUS"):
        try:
            return virtual_gpu_count(text)
        except ArgumentTypeError as error:
            raise UserError(f"GIVEWAY_VIRTUAL_GPUS: {error}.") from None
    return remembered.get("virtual_gpus")


def refusal_of_options(home: Home) -> str | None:
    """Return why such a server would refuse its options, in words that hold no secret."""
    try:
        remembered = remembered_options(home)
        automatic_virtual_gpus(remembered)
        sinks_of(remembered, home.ledger)
    except UserError as error:
        return str(error)
    return None
