"""What the stand-in for NVML has done to its cards, read from its own files."""

NAMES = {0: "1g.10gb", 1: "2g.20gb", 2: "3g.40gb", 3: "4g.40gb", 4: "7g.80gb", 7: "1g.10gb+me"}
NAMES[9] = "1g.20gb"
USUAL = [("2g.20gb", 0), ("1g.10gb", 2), ("3g.40gb", 4)]
"""The slices that a `mig` card begins with."""
HALVES = [("3g.40gb", 0), ("3g.40gb", 4)]


class Card:
    def __init__(self, machine, bus):
        self._layout = machine.folder / f"cards.layout-{bus}"
        self._calls = machine.folder / f"cards.calls-{bus}"

    @property
    def calls(self):
        return self._calls.read_text().split() if self._calls.exists() else []

    @property
    def has_pending_mode(self):
        mode, pending = self._layout.read_text().split()[:2]
        return mode != pending

    @property
    def slices(self):
        """Each slice and its start, or None with MIG off. An empty GPU instance is named so."""
        modes, *instances = (line.split() for line in self._layout.read_text().splitlines())
        slices = []
        for _, profile, start, parts in instances:
            name = NAMES[int(profile)]
            for size in parts.replace("0", "") or "0":
                slices.append((name if size == name[0] else f"{size}c.{name}", int(start)))
        return sorted(slices, key=lambda each: each[::-1]) if modes[0] == "1" else None

    def reset(self, *, keeps_mode):
        """Lose the slices, as at a reboot. An A100 keeps its mode, and an H100 does not."""
        self._layout.write_text("1 1\n" if keeps_mode else "0 0\n")

    def forget(self):
        self._layout.unlink(missing_ok=True)
        self._calls.unlink(missing_ok=True)
