"""How fast the ledger's record of measured use grows. Run: python -m benchmarks.measured_use

Invented runs of several kinds go through a server's meter into SQLite. Then the rows are read as
`simulate --ledger` reads them, and pruned as a server prunes them.
"""

import contextlib
import random
import tempfile
import time
import tracemalloc
import uuid
from pathlib import Path

import sqlalchemy as sa

from giveway._model.use import UseRecorder
from giveway._service.metering.meter import Meter
from giveway._store.ledger import pruning, reading
from giveway._store.ledger.connection import Ledger
from giveway._store.ledger.rows import Run
from giveway._store.ledger.tables import DAY, stretches
from giveway._store.ledger.writing import write

START = 1_798_761_600
RUNS_OF_A_KIND, DAYS = 50, 3
draw = random.Random(1)

# Each gives the peak use in a span, from its start and its length in seconds.
KINDS = {
    "Steady training": lambda at, span: draw.uniform(85, 100),
    "Ten quiet minutes an hour": lambda at, span: 15 if at % 3600 < 600 else 95,
    "A notebook, with four bursts an hour": lambda at, span: 80 * (draw.random() < span / 900),
    "A load that swings from 0% to 60% every 10 minutes": lambda at, span: abs(at % 600 - 300) / 5,
}


def rows_in_a_day(peak_of, span):
    recorder = UseRecorder()
    for at in range(0, DAY, span):
        recorder.add(at, at + span, peak_of(at, span))
    return len(recorder.stretches())


def pod():
    key = str(uuid.UUID(int=draw.getrandbits(128)))
    names = dict.fromkeys(("key", "job", "kin", "team", "user", "tier", "node"), key)
    times = {"submitted_at": START, "waited": 0, "started_at": START}
    return Run(**names, **times, gpus={"H100": 1000}, attempt=1, checkpoint="never")


def fill(ledger):
    """Measure each run once a minute, as from Prometheus, and write every six hours."""
    meter = Meter(START, lambda job_id: None)
    runs = [(pod(), peak_of) for peak_of in KINDS.values() for _ in range(RUNS_OF_A_KIND)]
    for run, _ in runs:
        meter.began(run)
    for at in range(START, START + DAYS * DAY, 60):
        for run, peak_of in runs:
            meter.peaked(run.key, at, at + 60, peak_of(at, 60), is_complete=True)
        if (at + 60) % (6 * 3600) == 0:
            write(ledger, meter.take("here", at + 60, everything=True))


def count_rows(ledger):
    with ledger.reading() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(stretches))


def measure(ledger):
    fill(ledger)
    rows = count_rows(ledger)
    with ledger.reading() as connection:
        size = connection.scalar(
            sa.text("SELECT sum(pgsize) FROM dbstat WHERE name LIKE '%stretches%'")
        )
    print(f"{rows:,} rows, of {size / rows:.0f} bytes each with their indexes")

    began = time.process_time()
    reading.stretches_since(ledger, 0)
    cpu = time.process_time() - began
    tracemalloc.start()
    reading.stretches_since(ledger, 0)
    _, memory = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"reading a million takes {cpu / rows * 1e6:.1f} s of CPU, and {memory / rows:.0f} MB")

    began = time.process_time()
    while pruning.prune(ledger, days=1, days_of_decisions=1):
        pass
    cpu = time.process_time() - began
    pruned = rows - count_rows(ledger)
    print(f"pruning a million takes {cpu / pruned * 1e6:.1f} s of CPU, going by {pruned:,}")


def main():
    print("| Rows a day, of one run | Measured each minute | Each second |")
    for name, peak_of in KINDS.items():
        print(f"| {name} | {rows_in_a_day(peak_of, 60)} | {rows_in_a_day(peak_of, 1)} |")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Ledger(str(Path(folder, "ledger.db")))) as ledger,
    ):
        measure(ledger)


if __name__ == "__main__":
    main()
