"""This module turns a cycle that would never end into an error that shows what led to it."""

from giveway._engine.state import State

# These are far more than any cycle that comes to an end has needed.
_STEPS_FOR_ANY_CYCLE = 1000
_STEPS_FOR_EACH_JOB = 20


class EngineLoop(RuntimeError):
    """A cycle did not come to an end, which means that two rules undo each other."""

    def __init__(self, state: State) -> None:
        lines = [
            f"scheduling at {state.now} did not come to an end. This is a bug in Giveway.",
            "The last events:",
            *(f"  {event!r:.300}" for event in state.recent_events),
            "The last changes of phase:",
            *(f"  job {job_id}: {old} -> {new}" for job_id, old, new in state.recent_moves),
        ]
        super().__init__("\n".join(lines))


class LoopGuard:
    """The LoopGuard counts a cycle's rounds and nominations, and raises when there are too many."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._steps = 0

    def reset(self) -> None:
        self._steps = 0

    def count(self) -> None:
        self._steps += 1
        # A cycle may make more jobs, as a sweep's tasks get places.
        beyond = self._steps - _STEPS_FOR_ANY_CYCLE
        if beyond > 0 and beyond > _STEPS_FOR_EACH_JOB * len(self._state.jobs):
            raise EngineLoop(self._state)
