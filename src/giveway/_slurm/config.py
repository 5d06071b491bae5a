"""This module reads a cluster's settings from `scontrol show config`."""

import re

from giveway._slurm.commands import NoAccountingError

_SETTING = re.compile(r"^(\S+) *= *(.*?) *$", re.MULTILINE)


class Config:
    """A Config has the settings that the controller runs with."""

    def __init__(self, shown: str) -> None:
        self._settings: dict[str, str] = {}
        for key, value in _SETTING.findall(shown):
            # The plugins' own settings follow, and some have the same names.
            self._settings.setdefault(key.lower(), "" if value == "(null)" else value)

    def get(self, key: str) -> str:
        """Return a setting, or "" if it is not set."""
        return self._settings.get(key.lower(), "")

    def words(self, key: str) -> frozenset[str]:
        """Return the items of a setting that is a list, in lower case."""
        return frozenset(filter(None, self.get(key).lower().split(",")))

    @property
    def cluster_name(self) -> str:
        return self.get("ClusterName")

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall("[0-9]+", self.get("SLURM_VERSION"))[:3]))

    @property
    def has_accounting(self) -> bool:
        return self.get("AccountingStorageType").endswith("slurmdbd")

    @property
    def accounts_gpus(self) -> bool:
        resources = self.words("AccountingStorageTRES")
        return self.has_accounting and any(r.partition(":")[0] == "gres/gpu" for r in resources)

    def require_gpu_accounting(self) -> None:
        if not self.has_accounting:
            raise NoAccountingError(
                "this Slurm cluster keeps no history of its jobs. That needs slurmdbd, and "
                "AccountingStorageType=accounting_storage/slurmdbd in slurm.conf."
            )
        if not self.accounts_gpus:
            raise NoAccountingError(
                "this Slurm cluster does not record its jobs' GPUs. Add gres/gpu to "
                "AccountingStorageTRES in slurm.conf, and restart slurmctld."
            )
