"""This module says what the job store keeps about MIG layouts."""

import msgspec
from msgspec import Struct

from giveway._model.mig_changes import Cut, MigChange
from giveway._store.job_store import JobStore
from giveway._store.records import KeyValue

_KEY = "mig-layouts"


class MigRecords(Struct, frozen=True):
    """These are the machine's present or last change of layout, and the layouts made so far."""

    change: MigChange | None = None
    gpus: tuple[str, ...] = ()
    """The UUIDs that the change's numbers stand for. A GPU that vanishes shifts the others."""
    made: dict[str, tuple[Cut, ...]] = {}
    """The slices that Giveway has made and nobody has changed since, by their GPU's UUID."""
    boot: str = ""
    """The boot of the machine in which it had those. No slice outlasts a reboot."""

    def to_record(self) -> KeyValue:
        return KeyValue(_KEY, self)


def stored_mig_records(store: JobStore) -> MigRecords:
    return msgspec.convert(store.value_of(_KEY) or {}, MigRecords)
