"""This module turns the GPUs, CPUs and memory that a job asks for into options of sbatch."""

import math
import re
from typing import NamedTuple

from giveway._backends.job_spec import JobSpec
from giveway._backends.option_support import SLURM, unsupported
from giveway._model.gpu_models import models_named
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted
from giveway._protocol.units import count_of
from giveway._slurm.cluster import Cluster
from giveway._slurm.nodes import Node

_MIG_PROFILE = re.compile(r"[0-9]g\.[0-9]+gb", re.IGNORECASE)


class Size(NamedTuple):
    """This is how a job's GPUs are divided, with the options that ask for them."""

    nodes: int
    gpus_per_node: int
    options: list[str]


def size_of(spec: JobSpec, cluster: Cluster) -> Size:
    gpus = 1 if spec.gpus is None else spec.gpus
    if spec.mig and spec.gpu_models:
        raise unsupported(SLURM, "--mig with --gpu-model", "A slice's type names both. Drop one")
    wanted = [spec.mig] if spec.mig else list(spec.gpu_models)
    if not gpus:
        if spec.cpu or spec.nodes:
            _refuse_if_too_large(spec, 0, cluster.nodes())
        return Size(spec.nodes or 1, 0, [f"--nodes={spec.nodes or 1}"])
    nodes = [node for node in cluster.nodes() if node.gpus]
    if not nodes:
        raise UserError(
            "no node of this Slurm cluster has a GPU. Its admin declares them in gres.conf, and "
            "with Gres= in slurm.conf. For a job that needs none, add --gpus 0."
        )
    model, options, nodes = _of_models(wanted, nodes) if wanted else ("", [], nodes)
    _refuse_if_too_large(spec, gpus, nodes)
    largest = max(node.gpus[model] if model else sum(node.gpus.values()) for node in nodes)
    count = spec.nodes or next(
        (n for n in range(math.ceil(gpus / largest), len(nodes) + 1) if gpus % n == 0), None
    )
    if count is None:
        raise UserError(
            f"{gpus:,} GPUs cannot be divided evenly among the nodes: there "
            f"{'is' if len(nodes) == 1 else 'are'} {len(nodes):,}, with up to {largest} each."
        )
    if gpus % count:
        raise UserError(f"{count_of(gpus, 'GPU')} cannot be divided evenly among {count} nodes.")
    gres = ":".join(filter(None, ["gpu", model, str(gpus // count)]))
    return Size(count, gpus // count, [f"--nodes={count}", f"--gres={gres}", *options])


def _refuse_if_too_large(spec: JobSpec, gpus: int, nodes: list[Node]) -> None:
    """Unless the site has EnforcePartLimits, Slurm takes such a job, and it waits for ever."""
    most_cpus = max((node.cpus for node in nodes), default=0)
    for noun, asked, most in (
        ("GPU", gpus, sum(sum(node.gpus.values()) for node in nodes)),
        ("node", spec.nodes or 1, len(nodes)),
        ("CPU", math.ceil((spec.cpu or 0) / 1000), most_cpus),
    ):
        if nodes and asked > most:
            where = " on a node" if noun == "CPU" else ""
            raise UserError(
                f"it asks for {count_of(asked, noun)}, and this cluster has at most {most:,} "
                f"for it{where}."
            )


def cpus_and_memory(spec: JobSpec) -> list[str]:
    """Both are for each node. Slurm has no part of a CPU."""
    cpus = [f"--cpus-per-task={math.ceil(spec.cpu / 1000)}"] if spec.cpu else []
    return [*cpus, f"--mem={spec.memory}M"] if spec.memory else cpus


def _of_models(wanted: list[str], nodes: list[Node]) -> tuple[str, list[str], list[Node]]:
    """Return the type to ask for, any other options, and the nodes that then remain.

    A site names its models as types of GPU, or as features of its nodes.
    """
    types = sorted({model for node in nodes for model in node.gpus if model})
    features = sorted({feature for node in nodes for feature in node.features})
    for name in wanted:
        if not (_matching([name], types) or _matching([name], features)):
            known = ", ".join(types or features) or "none"
            raise UserError(f"this cluster has no GPU model {quoted(name)}. It names: {known}.")
    if not all(_matching([name], types) for name in wanted):
        chosen = _matching(wanted, features)
        fitting = [node for node in nodes if set(chosen) & set(node.features)]
        return "", [f"--constraint={'|'.join(chosen)}"], fitting
    chosen = _matching(wanted, types)
    fitting = [node for node in nodes if set(node.gpus) <= set(chosen)]
    if len(chosen) == 1 or not fitting:
        return chosen[0], [], [node for node in nodes if chosen[0] in node.gpus]
    # Slurm takes one type only, so the nodes that have any other are ruled out.
    others = [node.name for node in nodes if not set(node.gpus) <= set(chosen)]
    return "", [f"--exclude={','.join(others)}"] if others else [], fitting


def _matching(wanted: list[str], names: list[str]) -> list[str]:
    """A name chooses its equal, or else as on one machine. But A100 is not a100_1g.10gb."""
    found = []
    for each in filter(None, wanted):
        equal = [name for name in names if name.lower() == each.lower().replace(" ", "_")]
        alike = [
            name for name in names if _MIG_PROFILE.search(each) or not _MIG_PROFILE.search(name)
        ]
        found += equal or models_named([each], alike)
    return sorted(set(found))
