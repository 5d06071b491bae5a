"""This module writes MIG layouts in the format of NVIDIA's mig-parted and mig-manager."""

from collections import Counter
from collections.abc import Iterable
from hashlib import sha256

from giveway._model.mig_changes import CardLayout

CONFIG_PREFIX = "giveway-"

Profiles = tuple[tuple[str, ...] | None, ...]
"""The profiles of each of a node's cards. None is a card with MIG off."""


def profiles_of(layouts: Iterable[CardLayout]) -> Profiles:
    return tuple(None if each is None else tuple(cut.profile for cut in each) for each in layouts)


def config_name(profiles: Profiles) -> str:
    """Name a layout by its content, since mig-manager acts only when a node's label changes."""
    return CONFIG_PREFIX + sha256(repr(profiles).encode()).hexdigest()[:8]


def config_entries(profiles: Profiles) -> list[dict[str, object]]:
    """Return an entry for each distinct layout of a node's cards."""
    entries = []
    for layout in dict.fromkeys(profiles):
        numbers = [number for number, slices in enumerate(profiles) if slices == layout]
        entry: dict[str, object] = {"devices": numbers, "mig-enabled": layout is not None}
        if layout is not None:
            entry["mig-devices"] = dict(Counter(layout))
        entries.append(entry)
    return entries
