"""This module parses Slurm's trackable resources (TRES), as in `cpu=4,mem=8G,gres/gpu=2`."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from giveway._protocol.quoting import quoted

_GPU = "gres/gpu"
_MIB_BY_SUFFIX = {"": 1, "K": 2**-10, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}
_AMOUNT = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)([KMGTP]?)")


class Tres(NamedTuple):
    """This is what a job asked for or was allocated, over all of its nodes."""

    gpus: int
    models: tuple[str, ...]
    """The GPU models, if Slurm names the model of every one of the GPUs."""
    cpus: float
    memory: float
    """In MiB."""
    nodes: int
    has_shards: bool
    """Whether it has parts of a GPU, as shards or through MPS."""


def parse_amounts(text: str) -> dict[str, float]:
    """Return each resource's amount, with memory in MiB. Raises ValueError."""
    amounts = {}
    for pair in filter(None, text.split(",")):
        name, _, amount = pair.strip().partition("=")
        if match := _AMOUNT.fullmatch(amount):
            number, suffix = match.groups()
            scale = _MIB_BY_SUFFIX[suffix]
            if suffix and name != "mem":
                # Only memory is counted in MiB. For anything else, 1K is 1,024.
                scale *= 1024**2
            amounts[_GPU if name.lower() == _GPU else name] = float(number) * scale
        elif not amount or name.startswith(_GPU):
            raise ValueError(f"{quoted(pair)} is not of the form NAME=AMOUNT.")
    return amounts


def gpus_by_model(amounts: Mapping[str, float]) -> dict[str, float]:
    """Return the GPUs of each model. The key "" holds the count over all models."""
    gpus = {}
    for name, amount in amounts.items():
        resource, _, model = name.partition(":")
        if resource == _GPU:
            gpus[model] = amount
    return gpus


def tres_from_amounts(amounts: Mapping[str, float]) -> Tres:
    by_model = {model: count for model, count in gpus_by_model(amounts).items() if count > 0}
    # Slurm may list the same GPUs twice: once in all, and once by model.
    gpus = by_model.pop("", 0) or sum(by_model.values())
    return Tres(
        gpus=int(gpus),
        models=tuple(sorted(by_model)) if sum(by_model.values()) >= gpus else (),
        cpus=max(0, amounts.get("cpu", 0)),
        memory=max(0, amounts.get("mem", 0)),
        nodes=int(max(0, amounts.get("node", 0))),
        has_shards=any(name.startswith(("gres/shard", "gres/mps")) for name in amounts),
    )


@lru_cache(maxsize=10_000)
def parse_tres(text: str) -> Tres:
    return tres_from_amounts(parse_amounts(text))
