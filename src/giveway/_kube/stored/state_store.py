"""What the scheduler keeps in its own namespace, where tenants cannot reach it."""

import base64
import logging
import os
import time
from typing import Any

from giveway._kube.client.api import Api, ApiError
from giveway._kube.stored.binding_record import Signer

log = logging.getLogger(__name__)

DEFAULT_NAMESPACE = "giveway-system"
STATE, STATUS, SEAL = "giveway-state", "giveway-status", "giveway-seal"
TOKEN = "dashboard-token"


class StateStore:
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

    async def signer(self) -> Signer:
        data = await self._secret({"key": os.urandom(32).hex(), "made-at": str(int(time.time()))})
        return Signer(data["key"], float(data["made-at"]))

    async def dashboard_token(self) -> str:
        return (await self._secret({TOKEN: os.urandom(24).hex()}))[TOKEN].decode()

    async def secret(self) -> dict[str, bytes]:
        return _data(await self._api.find(f"{self._root}/secrets/{SEAL}"))

    async def _secret(self, made: dict[str, str]) -> dict[str, bytes]:
        """With these put in, unless it has them."""
        path = f"{self._root}/secrets/{SEAL}"
        while not made.keys() <= (data := _data(found := await self._api.find(path))).keys():
            if found is None:
                body = {"metadata": {"name": SEAL}, "stringData": made}
                await self._api.send("POST", f"{self._root}/secrets", body)
            else:
                version = {"resourceVersion": found["metadata"]["resourceVersion"]}
                await self._api.patch(path, {"metadata": version, "stringData": made})
            log.info("made a new %s, in Secret %s", next(iter(made)), SEAL)
        return data


def _data(secret: dict[str, Any] | None) -> dict[str, bytes]:
    encoded = (secret or {}).get("data") or {}
    return {name: base64.b64decode(value) for name, value in encoded.items()}
