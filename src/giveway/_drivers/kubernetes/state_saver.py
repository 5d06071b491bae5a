"""This module saves what the next leader cannot work out from the pods, and loads it again."""

import asyncio
import logging

import msgspec

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.sync.gating.dependencies import Dependencies
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._kube.stored.state_store import (
    AWAITED_ENDS,
    ENGINE_STATE,
    LAST_GOOD_POLICY,
    RESTART_RECORDS,
    STATE,
    StateStore,
)
from giveway._model.events import PersistentState

log = logging.getLogger(__name__)

# A ConfigMap holds 1 MiB, and most of that is for the restart records.
_MAX_VALUE_LENGTH = 100_000


def load_state(stored: dict[str, str]) -> tuple[RestartHistory, PersistentState | None]:
    """Decode the data of the state ConfigMap. If it is damaged, the leader starts afresh."""
    try:
        restarts = RestartHistory(stored.get(RESTART_RECORDS, ""))
        engine_state: PersistentState | None = msgspec.json.decode(
            stored.get(ENGINE_STATE) or "null", type=PersistentState | None
        )
    except msgspec.MsgspecError as error:
        log.warning("ConfigMap %s cannot be read, so past use is forgotten: %s", STATE, error)
        return RestartHistory(), None
    return restarts, engine_state


def load_dependencies(stored: dict[str, str]) -> Dependencies:
    try:
        return Dependencies(stored.get(AWAITED_ENDS, ""))
    except (msgspec.MsgspecError, ValueError) as error:
        log.warning("ConfigMap %s cannot be read, so past ends are forgotten: %s", STATE, error)
        return Dependencies()


class StateSaver:
    """This writes the restart records, the engine's state and the policy to the state ConfigMap.

    A failed write stops nothing. At worst, a new leader does not know how old preempted jobs are.
    """

    def __init__(self, driver: KubernetesDriver, store: StateStore, stored: dict[str, str]) -> None:
        self._driver = driver
        self._store = store
        self._stored = stored
        """What the ConfigMap holds."""
        self._saved_restarts_version = driver.restarts.version
        self._encoded_ends = (driver.dependencies.version, stored.get(AWAITED_ENDS, "{}"))
        self._lock = asyncio.Lock()

    async def save_if_restarts_changed(self) -> None:
        if self._saved_restarts_version != self._driver.restarts.version:
            await self.save()

    async def save(self) -> None:
        """Write the keys that have changed."""
        driver = self._driver
        async with self._lock:
            version = driver.restarts.version
            state = {LAST_GOOD_POLICY: _unless_too_long(driver.policy_to_save)}
            if version != self._saved_restarts_version:
                state[RESTART_RECORDS] = driver.restarts.encode(driver.clock.now())
            if self._encoded_ends[0] != driver.dependencies.version:
                self._encoded_ends = driver.dependencies.version, driver.dependencies.encode()
            if self._encoded_ends[1] != self._stored.get(AWAITED_ENDS, "{}"):
                state[AWAITED_ENDS] = self._encoded_ends[1]
            if driver.state_to_save:
                encoded = msgspec.json.encode(driver.state_to_save).decode()
                state[ENGINE_STATE] = _unless_too_long(encoded)
            changed = {key: text for key, text in state.items() if self._stored.get(key) != text}
            if not changed or await self._store.try_write(STATE, changed):
                self._stored |= changed
                self._saved_restarts_version = version


def _unless_too_long(text: str) -> str:
    return text if len(text) <= _MAX_VALUE_LENGTH else ""
