"""This module tells a history's format by its content, and calls the reader for it."""

from giveway._sources.files.documents import has_key
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.table import MissingColumnError
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.csv_jobs import read_csv_jobs
from giveway._sources.history.wrong_files import fail_if_known_kind
from giveway._sources.records import History
from giveway._sources.slurm.allocations import SACCT_COMMAND
from giveway._sources.slurm.documents import is_slurm_document
from giveway._sources.slurm.jobs import is_sacct, read_sacct
from giveway._sources.slurm.jobs_json import read_sacct_json


def parse_history(file: TextFile, dates: DateOrder | None = None) -> History:
    if not file.head:
        file.fail("it is empty. Name a history of jobs: CSV, sacct's output or saved pods.")
    if has_key(file, ["apiVersion"]):
        # This brings in aiohttp, which is slow to load.
        from giveway._sources.history.saved_pods import SavedCluster

        return SavedCluster(file).history()
    if is_slurm_document(file):
        return read_sacct_json(file)
    try:
        return read_sacct(file, dates) if is_sacct(file) else read_csv_jobs(file, dates)
    except MissingColumnError:
        fail_if_known_kind(file)
        if "gres/gpu=" in file.head and not is_sacct(file):
            file.fail(f"sacct's header is missing. Export it without -n: {SACCT_COMMAND}")
        raise
