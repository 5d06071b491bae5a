"""This module tells a history's format by its content, and calls the reader for it."""

from giveway._sources.files.documents import has_key, is_json
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.csv_jobs import read_csv_jobs
from giveway._sources.history.saved_pods import SavedCluster
from giveway._sources.records import History
from giveway._sources.slurm.jobs import SACCT_COMMAND, is_sacct, read_sacct, read_sacct_json


def parse_history(file: TextFile, dates: DateOrder | None = None) -> History:
    if not file.head:
        file.fail("it is empty. Name a history of jobs: CSV, sacct's output or saved pods.")
    if has_key(file, ["apiVersion"]):
        return SavedCluster(file).history()
    if is_json(file):
        return read_sacct_json(file)
    if is_sacct(file):
        return read_sacct(file, dates)
    if "gres/gpu=" in file.head.partition("\n")[0]:
        file.fail(f"sacct's header is missing. Export it without -n: {SACCT_COMMAND}")
    return read_csv_jobs(file, dates)
