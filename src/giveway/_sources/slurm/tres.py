"""Slurm's lists of resources."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from giveway._protocol.quoting import quoted

_GPU = "gres/gpu"
_MIB = {"": 1, "K": 2**-10, "M": 1, "G": 2**10, "T": 2**20, "P": 2**30}
_AMOUNT = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)([KMGTP]?)")


class Tres(NamedTuple):
    gpus: int
    models: tuple[str, ...]
    cpus: float
    memory: float
    nodes: int
    has_shards: bool


def parse_amounts(text: str) -> dict[str, float]:
    """Of `cpu=4,mem=8G`. Memory is in MiB. Raises ValueError."""
    found = {}
    for pair in filter(None, text.split(",")):
        name, _, amount = pair.strip().partition("=")
        if match := _AMOUNT.fullmatch(amount):
            scale = _MIB[match[2]] * (1024**2 if match[2] and name != "mem" else 1)
            found[name.lower() if name.lower() == _GPU else name] = float(match[1]) * scale
        elif not amount or name.startswith(_GPU):
            raise ValueError(f"{quoted(pair)} is not of the form NAME=AMOUNT.")
    return found


def gpus_by_model(amounts: Mapping[str, float]) -> dict[str, float]:
    """The key "" has those of every model."""
    named = {name.partition(":"): amount for name, amount in amounts.items()}
    return {model: amount for (name, _, model), amount in named.items() if name == _GPU}


def tres_from_amounts(amounts: Mapping[str, float]) -> Tres:
    """Typed and untyped GPUs are the same ones."""
    typed = {model: count for model, count in gpus_by_model(amounts).items() if count > 0}
    gpus = typed.pop("", 0) or sum(typed.values())
    cpus, memory, nodes = (max(0, amounts.get(name, 0)) for name in ("cpu", "mem", "node"))
    models = tuple(sorted(typed)) if sum(typed.values()) >= gpus else ()
    has_shards = any(name.startswith(("gres/shard", "gres/mps")) for name in amounts)
    return Tres(int(gpus), models, cpus, memory, int(nodes), has_shards)


@lru_cache(maxsize=10_000)
def parse_tres(text: str) -> Tres:
    return tres_from_amounts(parse_amounts(text))
