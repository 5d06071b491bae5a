"""This starts a real server that has one of everything that a calendar can hold."""

import json
import time
from datetime import UTC, datetime

from tests.support import eventually

MARKUP = '<img src=x onerror="alert(1)">'


def in_hours(hours):
    return datetime.fromtimestamp(time.time() + hours * 3600, UTC).isoformat()


def serve_a_busy_calendar(machine, flags=()):
    """GPU 0 has a job in the way of maintenance, 1 is reserved, and 2 is in maintenance."""
    machine.serve(gpus=4, flags=flags)
    machine.hold(f"--tier critical --name '{MARKUP}'").reaches("running")
    begun = {"start": in_hours(-1), "duration": "5h"}
    reservations = {
        "upgrade": {"cards": [0], "start": in_hours(2), "duration": "1h"},
        "lesson": {"team": "<i>lab", "cards": [1], "lend": False, "reason": MARKUP, **begun},
        "fan": {"cards": [2], **begun},
        "later": {"cards": [3], "start": "2127-01-14T14:00Z", "duration": "1h"},
    }
    machine.policy.write_text(json.dumps({"reservations": reservations}))
    eventually(lambda: machine.status()["calendar"])

    waiting = f"--team a --gpus 4 --name '{MARKUP}'"
    machine.hold(f"{waiting} --time-limit 1h --deadline +2h --begin +90m")
    machine.hold(f"{waiting} --time-limit 1h --deadline +9d --array 1-3")
    late = machine.hold(f"{waiting} --time-limit 1s --deadline +3s")
    eventually(lambda: late["deadline"]["state"] == "missed")
