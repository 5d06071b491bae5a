"""This module writes dates for annotations and policies."""

import math
import time
from datetime import UTC, datetime


def from_now(seconds):
    return math.ceil(time.time() + seconds)


def iso(moment):
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
