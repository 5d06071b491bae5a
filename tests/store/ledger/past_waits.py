"""This module gives a ledger a past, for a server to go by."""

import time

from giveway._store.ledger.rows import Batch, Ending, Run, UsageInterval
from giveway._store.ledger.writing import write


def write_past_waits(ledger, source, team):
    """Write 30 runs of a day ago, of tier standard and on one GPU, that waited 90 minutes."""
    at = time.time() - 86400
    facts = {"team": team, "user": "u", "tier": "standard", "gpus": {"": 1000}, "node": "n"}
    times = {"submitted_at": at - 5400, "waited": 5400, "started_at": at}
    runs = (
        Run(key=name, job=name, kin=name, attempt=1, checkpoint="never", **facts, **times)
        for name in (f"past-{number}" for number in range(30))
    )
    intervals = [UsageInterval(run, at, at, ending=Ending("exited", "")) for run in runs]
    write(ledger, Batch(source, at, intervals))
