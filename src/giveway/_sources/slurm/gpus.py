"""This module says how much of which GPU models a Slurm job or node has, so as to price it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from giveway._model import mig
from giveway._model.resources import WHOLE
from giveway._slurm.hostlist import expand_hostlist
from giveway._slurm.nodes import Node
from giveway._slurm.tres import Tres

_MIG_PROFILE = re.compile(r"(?<![0-9])[1-7]g\.[0-9]{1,3}gb")


@lru_cache(maxsize=256)
def size_of(model: str) -> int:
    """Return the thousandths of a card in one of Slurm's GPUs, which may be a MIG instance."""
    match = _MIG_PROFILE.search(model)
    return mig.slice_of(model[: match.start()], match[0]).size if match else WHOLE


def sizes_of(counts: Mapping[str, int]) -> Counter[str]:
    """Turn counts of Slurm's GPUs into thousandths of a card, by model."""
    return Counter({model: count * size_of(model) for model, count in counts.items() if count})


def counts_of_job(tres: Tres, nodelist: str, nodes: Mapping[str, Node]) -> Counter[str]:
    """Return how many GPUs of each model a job has. The model is "" if it cannot be told.

    Slurm names the models only if they are in AccountingStorageTRES, or else the nodes tell. A job
    with several models is taken to have as many of each.
    """
    models = tres.models or _models_on(expand_hostlist(nodelist), nodes)
    each, rest = divmod(tres.gpus, len(models))
    return +Counter({model: each + (place < rest) for place, model in enumerate(models)})


def _models_on(names: Iterable[str], nodes: Mapping[str, Node]) -> tuple[str, ...]:
    models = set()
    for name in names:
        on_node = nodes[name].gpus if name in nodes else {}
        models.add(next(iter(on_node)) if len(on_node) == 1 else "")
    return tuple(sorted(models)) or ("",)
