"""What the scheduler keeps in its own namespace, where tenants cannot reach it."""

import base64
import logging
import os
import time
from typing import Any

from giveway.kubernetes.records import Sealer
from giveway.sources.kubernetes.api import Api, ApiError

log = logging.getLogger(__name__)

DEFAULT_NAMESPACE = "giveway-system"
STATE, STATUS, SEAL = "giveway-state", "giveway-status", "giveway-seal"


class Shelf:
    """The chart makes these objects. With wider rights, any that is missing is made here."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._root = api, f"/api/v1/namespaces/{namespace}"

    async def read(self, name: str) -> dict[str, str]:
        found = await self._api.find(f"{self._root}/configmaps/{name}")
        return dict((found or {}).get("data") or {})

    async def write(self, name: str, data: dict[str, str]) -> None:
        try:
            await self._api.patch(f"{self._root}/configmaps/{name}", {"data": data})
        except ApiError as error:
            if error.status != 404:
                raise
            body = {"metadata": {"name": name}, "data": data}
            await self._api.send("POST", f"{self._root}/configmaps", body)

    async def sealer(self) -> Sealer:
        path = f"{self._root}/secrets/{SEAL}"
        while not {"key", "made-at"} <= (data := _data(found := await self._api.find(path))).keys():
            made = {"key": os.urandom(32).hex(), "made-at": str(int(time.time()))}
            if found is None:
                body = {"metadata": {"name": SEAL}, "stringData": made}
                await self._api.send("POST", f"{self._root}/secrets", body)
            else:
                version = {"resourceVersion": found["metadata"]["resourceVersion"]}
                await self._api.patch(path, {"metadata": version, "stringData": made})
            log.info("made a new key, in Secret %s", SEAL)
        return Sealer(data["key"], float(data["made-at"]))


def _data(secret: dict[str, Any] | None) -> dict[str, bytes]:
    encoded = (secret or {}).get("data") or {}
    return {name: base64.b64decode(value) for name, value in encoded.items()}
