"""How a server is told to stop."""

import asyncio
import signal


def stop_on_signals() -> asyncio.Event:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    # People send SIGHUP to reload, and the policy reloads by itself.
    loop.add_signal_handler(signal.SIGHUP, lambda: None)
    return stopping
