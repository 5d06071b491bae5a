"""This module says in words how a job's command has ended."""

from signal import Signals


def describe_exit(exit_code: int | None, signal: int | None) -> str:
    if signal == Signals.SIGKILL:
        # The kernel sends it when memory runs out, and leaves no other trace that a user sees.
        return "it was killed by SIGKILL, perhaps for lack of memory"
    if signal:
        names = {known.value: known.name for known in Signals}
        return f"it was killed by {names.get(signal, f'signal {signal}')}"
    if exit_code is None:
        return "its command ended"
    return f"it exited with code {exit_code}"
