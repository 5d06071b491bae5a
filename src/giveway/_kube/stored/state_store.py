"""The scheduler keeps its state in its own namespace, where teams cannot reach it."""

import base64
import logging
import os
import time
from typing import Any

from giveway._kube.client.api import Api, ApiError
from giveway._kube.stored.binding_record import Signer

log = logging.getLogger(__name__)

DEFAULT_NAMESPACE = "giveway-system"

STATE = "giveway-state"
"""This ConfigMap is what a leader leaves to the next. Its keys follow."""
RESTART_RECORDS = "histories.json"
AWAITED_ENDS = "ends.json"
ENGINE_STATE = "memory.json"
LAST_GOOD_POLICY = "policy.yaml"

STATUS = "giveway-status"
"""This ConfigMap is what commands read."""

_MEANS_ACCOUNT = "giveway-means"
"""The chart's admission policy for shares reads an annotation of this ServiceAccount."""
_MEANS_ANNOTATION = "giveway.dev/means"

SECRET = "giveway-seal"
"""This Secret holds the key that signs pods' records, and the dashboard's TOKEN."""
TOKEN = "dashboard-token"


class StateStore:
    """This reads and writes the scheduler's two ConfigMaps and its Secret.

    The chart makes these objects. With wider rights, any that is missing is made here.
    """

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._root = f"/api/v1/namespaces/{namespace}"
        self.write_problem: str | None = None
        """The first lasting error that `try_write` met."""

    async def read(self, name: str) -> dict[str, str]:
        config_map = await self._api.find(f"{self._root}/configmaps/{name}") or {}
        return dict(config_map.get("data") or {})

    async def try_write(self, name: str, data: dict[str, str]) -> bool:
        """Set some keys of a ConfigMap, and say whether that worked."""
        try:
            await self._write(name, data)
        except ApiError as error:
            if not error.is_transient and self.write_problem is None:
                self.write_problem = f"cannot write ConfigMap {name}: {error}"
                log.warning("%s", self.write_problem)
            return False
        return True

    async def try_write_means(self, table: str) -> bool:
        """Tell the admission policy how cards are shared, and say whether that is settled."""
        path = f"{self._root}/serviceaccounts/{_MEANS_ACCOUNT}"
        try:
            await self._api.patch(path, {"metadata": {"annotations": {_MEANS_ANNOTATION: table}}})
        except ApiError as error:
            # An installation that lacks the account, or the right to it, has no such policy.
            return not error.is_transient
        return True

    async def signer(self) -> Signer:
        defaults = {"key": os.urandom(32).hex(), "made-at": str(int(time.time()))}
        data = await self._secret_with(defaults)
        return Signer(data["key"], float(data["made-at"]))

    async def dashboard_token(self) -> str:
        data = await self._secret_with({TOKEN: os.urandom(24).hex()})
        return data[TOKEN].decode()

    async def secret(self) -> dict[str, bytes]:
        return _data_of(await self._api.find(f"{self._root}/secrets/{SECRET}"))

    async def _write(self, name: str, data: dict[str, str]) -> None:
        try:
            await self._api.patch(f"{self._root}/configmaps/{name}", {"data": data})
        except ApiError as error:
            if error.status != 404:
                raise
            body = {"metadata": {"name": name}, "data": data}
            await self._api.send("POST", f"{self._root}/configmaps", body)

    async def _secret_with(self, defaults: dict[str, str]) -> dict[str, bytes]:
        """Return the Secret's data, having first put in `defaults` unless it has those keys."""
        path = f"{self._root}/secrets/{SECRET}"
        while True:
            secret = await self._api.find(path)
            data = _data_of(secret)
            if defaults.keys() <= data.keys():
                return data
            if secret is None:
                body = {"metadata": {"name": SECRET}, "stringData": defaults}
                await self._api.send("POST", f"{self._root}/secrets", body)
            else:
                version = {"resourceVersion": secret["metadata"]["resourceVersion"]}
                await self._api.patch(path, {"metadata": version, "stringData": defaults})
            log.info("made a new %s, in Secret %s", next(iter(defaults)), SECRET)


def _data_of(secret: dict[str, Any] | None) -> dict[str, bytes]:
    encoded = (secret or {}).get("data") or {}
    return {name: base64.b64decode(value) for name, value in encoded.items()}
