"""This module lists NVIDIA's MIG profiles: what each takes of its GPU, and where it can go."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from giveway._model.resources import WHOLE, Slice

_PROFILE = re.compile(r"(?:(\d)c\.)?(\d)g\.(\d{1,4})gb(?:[+.-][a-z.]+)?")
# A slice's real memory is below its name, by up to an eighth.
_USABLE_EIGHTHS = 7
# Where a family's real sizes are not known, each is taken to be this far below its name.
_LARGEST_SHORTFALL_MIB = 4096


class MigProfile(NamedTuple):
    """A profile is one size of MIG slice, such as 1g.10gb."""

    name: str
    compute: int
    """How many of the GPU's compute slices it takes."""
    width: int
    """How many of the GPU's memory slices it takes, in a row."""
    starts: tuple[int, ...]
    """The memory slices at which it may begin."""
    memory: int
    """Its usable memory."""

    @property
    def has_media_engines(self) -> bool:
        """Whether it takes the GPU's media engines, of which there is one set."""
        return "+me" in self.name

    def excludes(self, other: "MigProfile") -> bool:
        """Say whether the two want the same media engines. A `+me.all` leaves none for others."""
        if self.name.endswith("+me.all"):
            return not other.name.endswith("-me")
        return self.has_media_engines and other.has_media_engines


class Family(NamedTuple):
    """A family is the GPU models that have the same profiles."""

    name: str
    compute: int
    profiles: tuple[MigProfile, ...]
    """From the smallest to the largest. Of one size, the plain profile comes first."""
    memory: int
    """About how many MiB a whole GPU reports."""


def _of_seven(name: str, memory: int, gb: tuple[int, ...], mib: tuple[int, ...] = ()) -> Family:
    """Make a family of seven compute slices. The sizes are of 1, 2, 4 and 8 memory slices."""
    mib = mib or tuple(size * 1024 - _LARGEST_SHORTFALL_MIB for size in gb)
    one, two, four, eight = zip(gb, mib, strict=True)
    shapes = (
        (1, 1, tuple(range(7)), one, ""),
        (1, 1, tuple(range(7)), one, "+me"),
        (1, 2, (0, 2, 4, 6), two, ""),
        (2, 2, (0, 2, 4), two, ""),
        (3, 4, (4, 0), four, ""),
        (4, 4, (0,), four, ""),
        (7, 8, (0,), eight, ""),
    )
    profiles = (
        MigProfile(f"{compute}g.{size}gb{suffix}", compute, width, starts, usable)
        for compute, width, starts, (size, usable), suffix in shapes
    )
    return Family(name, 7, tuple(profiles), memory)


def _of_four(name: str, memory: int, *sizes: tuple[str, int, tuple[str, ...]]) -> Family:
    """Make a family of four compute slices. A size has a name, its MiB and its other suffixes."""
    profiles = []
    for width, (plain_name, usable, suffixes) in zip((1, 2, 4), sizes, strict=True):
        starts = tuple(range(0, 4, width))
        for suffix in ("", *suffixes):
            profiles.append(MigProfile(plain_name + suffix, width, width, starts, usable))
    return Family(name, 4, tuple(profiles), memory)


_A30 = _of_four(
    "A30", 24576, ("1g.6gb", 5888, ("+me",)), ("2g.12gb", 11904, ("+me",)), ("4g.24gb", 23936, ())
)
_RTX_PRO_6000 = _of_four(
    "RTX PRO 6000",
    97887,
    ("1g.24gb", 23680, ("+me", "+gfx", "+me.all", "-me")),
    ("2g.48gb", 47616, ("+gfx", "+me.all", "-me")),
    ("4g.96gb", 95616, ("+gfx",)),
)
_A100_40 = _of_seven("A100 40GB", 40960, (5, 10, 20, 40), (4864, 9856, 19968, 40192))
_A100_80 = _of_seven("A100 80GB", 81920, (10, 20, 40, 80), (9728, 19968, 40192, 80640))
_H100_80 = _of_seven("H100 80GB", 81559, (10, 20, 40, 80), (9728, 19968, 40192, 80640))
_H100_94 = _of_seven("H100 NVL", 95830, (12, 24, 47, 94), (11008, 22016, 47488, 95232))
_H100_96 = _of_seven("H100 96GB", 97871, (12, 24, 48, 96), (11008, 22016, 47488, 95232))
_H200 = _of_seven("H200", 143771, (18, 35, 71, 141), (16384, 33280, 71424, 143104))

# Each model's families, the commonest first. The keys are words in the model's name.
_FAMILIES_BY_MODEL = {
    "a30": (_A30,),
    "a100": (_A100_40, _A100_80),
    "a800": (_A100_80._replace(name="A800 80GB"), _A100_40._replace(name="A800 40GB")),
    "h100": (_H100_80, _H100_94, _H100_96),
    "h800": (_H100_80._replace(name="H800"), _H100_94._replace(name="H800 NVL")),
    "h20": (_H100_96._replace(name="H20"), _H200._replace(name="H20 141GB")),
    "h200": (_H200,),
    "gh200": (_H100_96._replace(name="GH200"), _of_seven("GH200 144GB", 146831, (18, 36, 72, 144))),
    "b200": (_of_seven("B200", 183359, (23, 45, 90, 180), (20992, 45056, 91136, 182272)),),
    "gb200": (
        _of_seven("GB200", 189471, (23, 47, 93, 186)),
        _of_seven("GB200 189GB", 193000, (24, 47, 95, 189)),
    ),
    "b300": (_of_seven("B300", 275040, (34, 67, 135, 269)),),
    "gb300": (_of_seven("GB300", 284208, (35, 70, 139, 278)),),
    "rtx pro 6000": (_RTX_PRO_6000,),
}
# These words in a name stand for a size. An H20-3e is the H20 of 141 GB.
_SIZE_WORDS = {"nvl": "94gb", "144g": "144gb", "3e": "141gb", "hbm3e": "141gb"}

FAMILIES = tuple(family for families in _FAMILIES_BY_MODEL.values() for family in families)


def family_of(model: str, memory: int = 0, profiles: Collection[str] = ()) -> Family | None:
    """Return a GPU's family, or None if it is not known to take MIG.

    Some names do not say the size: "NVIDIA H100" may have 94 or 96 GB. The whole GPU's `memory`
    then decides, or else the `profiles` of the slices that it has.
    """
    words = re.findall(r"[a-z0-9]+", model.lower().partition("mig")[0])
    name = " ".join(["", *words, ""])
    families = next((each for key, each in _FAMILIES_BY_MODEL.items() if f" {key} " in name), ())
    if len(families) < 2:
        return families[0] if families else None
    sizes = {f"7g.{_SIZE_WORDS.get(word, word)}" for word in words}
    for family in families:
        if family.profiles[-1].name in sizes:
            return family
    # A GH200 is named for its CPU's memory. Any other size in a name is one that is not known.
    if "gh200" not in words and any(re.fullmatch(r"\d+gb", word) for word in words):
        return None
    if memory:
        nearest = min(families, key=lambda family: abs(family.memory - memory))
        return nearest if math.isclose(nearest.memory, memory, rel_tol=0.1) else None
    return max(families, key=lambda family: sum(each.name in profiles for each in family.profiles))


def family_with(model: str, memory: int, profiles: Collection[MigProfile]) -> Family:
    """Return the family of a GPU that has stated its own profiles."""
    ordered = sorted(profiles, key=lambda each: (each.width, each.compute, len(each.name)))
    return Family(model, max(each.compute for each in profiles), tuple(ordered), memory)


def parse_profile(text: str) -> str:
    """Return the name as `nvidia-smi` spells it. Kubernetes' names have `.me` for `+me`."""
    name = text.strip().lower().removeprefix("mig").lstrip(" -")
    if not _PROFILE.fullmatch(name):
        raise ValueError(f"'{text}' is not a MIG profile. Write it like 1g.10gb.")
    return name.replace("gb.", "gb+", 1)


def slice_of(model: str, profile: str, replicas: int = 1, resource: str = "") -> Slice:
    """Describe a MIG slice, which is charged as its part of the GPU's compute."""
    match = _PROFILE.fullmatch(profile)
    if family := family_of(model):
        parts = family.compute
    elif "RTX" in model.upper():
        parts = 4
    else:
        parts = 7
    compute = min(int(match[1] or match[2]), parts) if match else parts
    return Slice(max(1, WHOLE * compute // (parts * replicas)), profile, replicas, resource)


def memory_of(model: str, profile: str) -> int:
    """Return the memory that a slice has at least, for when the slice itself does not say."""
    family = family_of(model, profiles=[profile])
    match = _PROFILE.fullmatch(profile)
    known = {each.name: each.memory for each in family.profiles} if family else {}
    return known.get(profile) or (int(match[3]) * 1024 * _USABLE_EIGHTHS // 8 if match else 0)
