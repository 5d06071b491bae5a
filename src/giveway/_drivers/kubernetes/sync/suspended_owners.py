"""This module keeps the list of the owners that Giveway has suspended and has yet to resume."""

import asyncio
import logging
from collections.abc import Iterable

from giveway._kube.client.informer import InformerCache, ObjectKey
from giveway._kube.stored.binding_record import Signer
from giveway._kube.stored.ending import is_to_stay_suspended
from giveway._kube.stored.suspension_mark import SUSPENDED, marked_owner
from giveway._kube.translate.suspension import SUSPENDABLE, Owner

log = logging.getLogger(__name__)


class SuspendedOwners:
    """These are the owners with a genuine mark. In shadow mode, with no `signer`, none has one."""

    def __init__(self, informers: InformerCache, signer: Signer | None) -> None:
        self._informers = informers
        self._signer = signer
        self.by_key: dict[ObjectKey, Owner] = {}
        self.has_any = asyncio.Event()

    def apply_changes(self, changes: Iterable[ObjectKey]) -> None:
        for key in changes:
            if key[0] in SUSPENDABLE and self._signer:
                self._update(key, self._signer)
        if self.by_key:
            self.has_any.set()
        else:
            self.has_any.clear()

    def _update(self, key: ObjectKey, signer: Signer) -> None:
        self.by_key.pop(key, None)
        found = self._informers.get(*key)
        if found is None or SUSPENDED not in found.metadata.annotations:
            return
        if is_to_stay_suspended(found.metadata.annotations, found.metadata.labels):
            return
        if owner := marked_owner(key[0], found, signer):
            self.by_key[key] = owner
        else:
            log.warning("%s %s/%s has a %s that is not ours, and is ignored", *key, SUSPENDED)
