"""This module connects a command to a cluster, with its user's credentials."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import NoReturn, TypeVar

from giveway._backends.kubernetes.names import Name
from giveway._backends.protocol import (
    Remark,
)
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import ClusterConfig, load_config
from giveway._kube.stored.state_store import DEFAULT_NAMESPACE
from giveway._kube.translate.keys import MAX_VALUE_LENGTH
from giveway._protocol.errors import UserError

T = TypeVar("T")

_WRITE_WITHIN = 30.0


class Cluster:
    """This is a cluster as one user reaches it. Making one does no I/O."""

    def __init__(
        self, kubeconfig: Path | None, context: str | None, namespace: str | None, remark: Remark
    ) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        self.scheduler_namespace = namespace or DEFAULT_NAMESPACE
        self.remark = remark

    @cached_property
    def config(self) -> ClusterConfig:
        return load_config(self._kubeconfig, self._context)

    def call(self, request: Callable[[Api], Awaitable[T]], *, may_write: bool = False) -> T:
        """Run `request` with a new connection, and turn the API server's errors into UserError."""
        credentials = Credentials(self.config)

        async def permit_write() -> float:
            return _WRITE_WITHIN

        async def connect_and_request() -> T:
            async with Api(credentials, permit_write if may_write else None) as api:
                try:
                    return await request(api)
                except ApiError as error:
                    raise api.explain(error) from None

        return asyncio.run(connect_and_request())

    def user_name(self) -> str:
        """Return who the API server takes this user for. Every account may ask that."""
        return self._user_name

    @cached_property
    def _user_name(self) -> str:
        async def ask(api: Api) -> str:
            review = await api.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
            return str(json.loads(review)["status"]["userInfo"]["username"])[-MAX_VALUE_LENGTH:]

        return self.call(ask, may_write=True)

    def parse_id(self, job_id: str) -> Name:
        if "/" in job_id:
            pod_name = Name(*job_id.split("/", 1))
        else:
            pod_name = Name(self.config.namespace, job_id)
        # An empty name, or one of dots, would lead to another path of the API.
        if not pod_name.is_gang and not all(word.strip(".") for word in pod_name):
            raise UserError(f"'{job_id}' names no pod. Write POD or NAMESPACE/POD.")
        return pod_name


def refuse(action: str, advice: str) -> NoReturn:
    raise UserError(f"this command cannot {action} on Kubernetes. {advice}.")
