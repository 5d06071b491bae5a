"""This module saves and restores one rank's random state, in Python, NumPy and PyTorch."""

import hashlib
import random
import sys
from typing import Any

import torch

RandomState = dict[str, Any]


def random_state() -> RandomState:
    state: RandomState = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    # Only this rank's GPU is read, since to touch another would take memory there.
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def random_state_digest() -> bytes:
    """Return a value that changes whenever this process draws a random number on the CPU."""
    state = random_state()
    parts = [state["python"], state["torch"].tolist(), state.get("numpy")]
    return hashlib.sha256(repr(parts).encode()).digest()


def set_random_state(state: RandomState) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
