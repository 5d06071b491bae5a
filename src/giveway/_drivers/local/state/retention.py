"""This module removes the records, environments and output of old jobs. Checkpoints stay."""

import asyncio
import contextlib
import shutil

from giveway._drivers.local.state.journal import Journal
from giveway._protocol.home import Home
from giveway._service.monitoring import Monitoring
from giveway._store.job_store import StoreError

_POLL_LEDGER_EVERY = 1.0
_CLEAN_UP_EVERY = 3600.0
_BATCH_SIZE = 200


async def enforce_retention(home: Home, journal: Journal, monitoring: Monitoring) -> None:
    """Remove expired jobs from time to time, until cancelled."""
    store = journal.store
    # What the ledger lacks can be recovered only from these records, so they wait for it.
    while monitoring.ledger_writer.written_at is None:
        await asyncio.sleep(_POLL_LEDGER_EVERY)
    while True:
        days = monitoring.engine.policy.retention.jobs
        written_at = monitoring.ledger_writer.written_at or 0
        with contextlib.suppress(StoreError):
            while expired := store.expired_jobs(days, written_at, _BATCH_SIZE):
                journal.expiring.update(expired)
                await asyncio.to_thread(_remove_folders, home, store.with_tasks(expired))
                store.delete_jobs(expired)
                journal.expiring.clear()
        await asyncio.sleep(_CLEAN_UP_EVERY)


def _remove_folders(home: Home, job_ids: list[str]) -> None:
    for job_id in job_ids:
        for folder in home.job_folder(job_id).glob("attempt-*"):
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            home.final_record(job_id).unlink()
        # A checkpoint may be the only copy of what the job made, so only an empty folder goes.
        for folder in (*home.job_folder(job_id).glob("checkpoint*"), home.job_folder(job_id)):
            with contextlib.suppress(OSError):
                folder.rmdir()
