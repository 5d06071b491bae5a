"""This module matches names of GPU models, which each source spells its own way."""

import re
from collections.abc import Collection


def models_named(names: Collection[str], known: Collection[str]) -> list[str]:
    """Return the known models that the names mean, or all of them if there is no name.

    A name matches a model whole, or else some of its words in a row, as `H100` or `a100-sxm4` do.
    """
    wanted = {name for name in names if name in known}
    for name in names:
        if name not in known and _words(name).strip():
            wanted.update(model for model in known if _words(name) in _words(model))
    return [model for model in known if model in wanted or not names]


def models_like(names: Collection[str], known: Collection[str]) -> list[str]:
    """Match as `models_named` does, and also where the known name is the shorter of the two."""
    shorter = (model for model in known if model and models_named([model], names))
    return models_named(names, known) or list(shorter)


def _words(name: str) -> str:
    return " ".join(["", *re.findall(r"[^\W_]+", name.lower()), ""])
