"""This module turns the signals that stop a server into an event."""

import asyncio
import signal


def stop_on_signals() -> asyncio.Event:
    """Return an event that SIGTERM and SIGINT set."""
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    # People send SIGHUP to reload, and the policy reloads by itself.
    loop.add_signal_handler(signal.SIGHUP, lambda: None)
    return stopping
