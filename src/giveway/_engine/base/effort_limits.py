"""This module bounds the work that the engine does for one event.

Work is counted in steps and not in seconds, so that the same events always give the same decisions.
A step is about the work of looking at one job or one node in a search for victims.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EffortLimits:
    """EffortLimits are the sizes past which the engine gives up some thoroughness for speed.

    Only tests change them, to reach with a small cluster what would take a large one.
    """

    jobs_compared: int = 768
    """A search that has found enough good nodes stops once it has looked at this many jobs."""
    cheap_search: float = 48
    """A failed search backs off if its steps, or the queue's job classes, are more than this."""
    large_cluster: int = 768
    """Among more placed jobs than this, something changes every second, so back-offs are longer."""
    long_queue: int = 1000
    """In a queue of more job classes than this, borrowers back off longer in proportion."""
    cycle_steps: int = 20_000
    """After this many steps, a cycle postpones the searches of jobs that are not protected."""
    cycle_steps_in_long_queue: int = 2_500
    """In a long queue, `cycle_steps` shrinks in proportion, down to this."""
