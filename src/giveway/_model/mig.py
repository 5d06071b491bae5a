"""This module lists NVIDIA's MIG profiles: what each takes of its GPU, and where it can go."""

import re
from typing import NamedTuple

from giveway._model.resources import WHOLE, Slice

_PROFILE = re.compile(r"(?:(\d)c\.)?(\d)g\.(\d{1,4})gb(?:[+.-][a-z.]+)?")
# A slice's real memory is below its name, by up to an eighth.
_USABLE_EIGHTHS = 7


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
        return self.name.endswith("+me")


class Family(NamedTuple):
    """A family is the GPU models that have the same profiles."""

    name: str
    compute: int
    profiles: tuple[MigProfile, ...]


def _of_seven(name: str, gb: tuple[int, ...], mib: tuple[int, ...]) -> Family:
    """Make a family of seven compute slices. The sizes are of 1, 2, 4 and 8 memory slices."""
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
        MigProfile(f"{compute}g.{size}gb{suffix}", compute, width, starts, memory)
        for compute, width, starts, (size, memory), suffix in shapes
    )
    return Family(name, 7, tuple(profiles))


_A30 = Family(
    "A30",
    4,
    (
        MigProfile("1g.6gb", 1, 1, (0, 1, 2, 3), 5888),
        MigProfile("1g.6gb+me", 1, 1, (0, 1, 2, 3), 5888),
        MigProfile("2g.12gb", 2, 2, (0, 2), 11904),
        MigProfile("2g.12gb+me", 2, 2, (0, 2), 11904),
        MigProfile("4g.24gb", 4, 4, (0,), 23936),
    ),
)
_A100_40 = _of_seven("A100 40GB", (5, 10, 20, 40), (4864, 9856, 19968, 40192))
_A100_80 = _of_seven("A100 80GB", (10, 20, 40, 80), (9728, 19968, 40192, 80640))
_H100 = _of_seven("H100 80GB", (10, 20, 40, 80), (9728, 19968, 40192, 80640))
_H100_NVL = _of_seven("H100 NVL", (12, 24, 47, 94), (11008, 22016, 47488, 95232))
_H200 = _of_seven("H200", (18, 35, 71, 141), (16384, 33280, 71424, 143104))
_B200 = _of_seven("B200", (23, 45, 90, 180), (20992, 45056, 91136, 182272))

FAMILIES = (_A30, _A100_40, _A100_80, _H100, _H100_NVL, _H200, _B200)


def family_of(model: str) -> Family | None:
    words = set(re.findall(r"[a-z0-9]+", model.lower()))
    if "a100" in words:
        return _A100_80 if "80gb" in words else _A100_40
    if "h100" in words:
        return _H100_NVL if "nvl" in words else _H100
    return next((f for f in (_A30, _H200, _B200) if f.name.lower() in words), None)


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
    family = family_of(model)
    match = _PROFILE.fullmatch(profile)
    known = {each.name: each.memory for each in family.profiles} if family else {}
    return known.get(profile) or (int(match[3]) * 1024 * _USABLE_EIGHTHS // 8 if match else 0)
