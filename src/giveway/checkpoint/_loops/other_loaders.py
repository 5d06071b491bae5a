"""This module finds the loaders that a script reads by itself, whose position no helper knows."""

import gc
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter


def open_iterators() -> set[int]:
    """Return the ids of the iterators over a DataLoader that have not reached its end."""
    kinds = _BaseDataLoaderIter.__subclasses__()
    kinds += [subclass for kind in kinds for subclass in kind.__subclasses__()]
    found = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    return {id(iterator) for iterator in found if not _is_finished(iterator)}


def _is_finished(iterator: Any) -> bool:
    try:
        return bool(iterator._num_yielded >= len(iterator))
    except (TypeError, AttributeError):
        return False
