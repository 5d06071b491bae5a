"""This module lists the MIG layouts that one GPU allows, and scores them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from giveway._model.mig import Family, MigProfile
from giveway._model.mig_changes import Cut

Layout = tuple[MigProfile, ...]
"""The slices of one GPU."""


def slices_used(layout: Layout, wanted: Mapping[MigProfile, int]) -> list[MigProfile]:
    used = []
    for profile, count in Counter(layout).items():
        used += [profile] * min(count, wanted.get(profile, 0))
    return used


def layout_score(layout: Layout, wanted: Mapping[MigProfile, int]) -> tuple[int, ...]:
    """Score a layout by what is used of it, then by how useful the rest is. More is better."""
    used = slices_used(layout, wanted)
    size_used = sum(profile.width + profile.compute for profile in used)
    media_engines = sum(profile.has_media_engines for profile in layout)
    media_engines_used = sum(profile.has_media_engines for profile in used)
    compute = sum(profile.compute for profile in layout)
    return size_used, len(used), media_engines_used - media_engines, compute, len(layout)


@cache
def layouts_of(family: Family) -> list[Layout]:
    """Return every legal layout, each with its largest slices first."""
    profiles = sorted(
        family.profiles,
        key=lambda profile: (-profile.width, -profile.compute, profile.has_media_engines),
    )
    # The list grows as it is read: each layout is extended by every slice no larger than its last.
    found: list[Layout] = [()]
    for layout in found:
        first_allowed = profiles.index(layout[-1]) if layout else 0
        for profile in profiles[first_allowed:]:
            longer = (*layout, profile)
            if sum(each.compute for each in longer) <= family.compute and is_legal(longer):
                found.append(longer)
    return found[1:]


def is_legal(layout: Sequence[MigProfile]) -> bool:
    return cuts_for(layout) is not None


def cuts_for(layout: Sequence[MigProfile], taken: int = 0) -> tuple[Cut, ...] | None:
    """Give the slices ranges of memory that do not overlap, or return None if there are none.

    `taken` has a bit set for each unit of memory that is given out already.
    """
    if not layout:
        return ()
    first, *rest = layout
    if any(first.excludes(other) or other.excludes(first) for other in rest):
        return None
    for start in first.starts:
        bits = ((1 << first.width) - 1) << start
        if not taken & bits and (others := cuts_for(rest, taken | bits)) is not None:
            return Cut(first.name, start), *others
    return None


def cuts_beside(family: Family, kept: Sequence[Cut], new: Layout) -> tuple[Cut, ...] | None:
    """Return the kept slices where they are, and the new ones in what is left, if they fit."""
    profiles = {profile.name: profile for profile in family.profiles}
    # Nobody knows how much room a slice takes whose profile or place is not known.
    if any(cut.profile not in profiles or cut.start is None for cut in kept):
        return None
    fixed = [profiles[cut.profile]._replace(starts=(cut.start or 0,)) for cut in kept]
    if sum(profile.compute for profile in (*fixed, *new)) > family.compute:
        return None
    return cuts_for([*fixed, *new])


@lru_cache(maxsize=4096)
def room_for(family: Family, profile: MigProfile, kept: tuple[Cut, ...]) -> int:
    """Return how many slices of a profile fit on a GPU, beside those that it keeps."""
    count = 0
    while cuts_beside(family, kept, (profile,) * (count + 1)):
        count += 1
    return count


def layout_around(
    family: Family,
    kept: Sequence[Cut],
    profile: MigProfile,
    count: int,
    wanted: Mapping[MigProfile, int],
) -> tuple[Cut, ...]:
    """Return the best layout for what is wanted, with these slices kept and `count` new ones."""
    suitable = (layout for layout in layouts_of(family) if layout.count(profile) >= count)
    best_first = sorted(suitable, key=lambda layout: layout_score(layout, wanted), reverse=True)
    return next(filter(None, (cuts_beside(family, kept, layout) for layout in best_first)))
