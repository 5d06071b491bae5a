"""Removing the records and output of jobs that ended long ago. Their checkpoints stay."""

import asyncio
import contextlib
import shutil

from giveway._protocol.home import Home
from giveway._service.monitoring import Monitoring
from giveway._store.job_store import JobStore, StoreError

_AWAIT_LEDGER_EVERY = 1.0
_EVERY = 3600.0
_JOBS_AT_A_TIME = 200


async def keep_swept(home: Home, store: JobStore, overseer: Monitoring) -> None:
    while overseer.ledger_writer.written_at is None:
        await asyncio.sleep(_AWAIT_LEDGER_EVERY)
    while True:
        # What the ledger has not taken yet can be recovered only from these records.
        days, written_at = (
            overseer.engine.policy.retention.jobs,
            overseer.ledger_writer.written_at or 0,
        )
        with contextlib.suppress(StoreError):
            while expired := store.expired_jobs(days, written_at, _JOBS_AT_A_TIME):
                await asyncio.to_thread(_remove_folders, home, expired)
                store.forget(expired)
        await asyncio.sleep(_EVERY)


def _remove_folders(home: Home, job_ids: list[str]) -> None:
    for job_id in job_ids:
        for folder in home.job_folder(job_id).glob("attempt-*"):
            shutil.rmtree(folder, ignore_errors=True)
        # A checkpoint may be the only copy of what the job made, so only an empty folder goes.
        for folder in (home.checkpoint_folder(job_id), home.job_folder(job_id)):
            with contextlib.suppress(OSError):
                folder.rmdir()
