"""This module connects a command to a cluster, with its user's credentials."""

import json
import os
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import NoReturn, TypeVar

from giveway._backends.kubernetes.names import Name
from giveway._backends.kubernetes.owners import kind_named
from giveway._backends.kubernetes.session import Session
from giveway._backends.protocol import (
    Remark,
)
from giveway._kube.client.api import Api
from giveway._kube.client.kubeconfig import ClusterConfig, load_config
from giveway._kube.stored.state_store import DEFAULT_NAMESPACE
from giveway._kube.translate.keys import MAX_VALUE_LENGTH
from giveway._protocol.errors import UserError

T = TypeVar("T")


class Cluster:
    """This is a cluster as one user reaches it. Making one does no I/O."""

    def __init__(
        self,
        kubeconfig: Path | None,
        context: str | None,
        namespace: str | None,
        remark: Remark,
        job_namespace: str | None = None,
    ) -> None:
        self._job_namespace = job_namespace
        self._kubeconfig = kubeconfig
        self._context = context
        self.scheduler_namespace = namespace or DEFAULT_NAMESPACE
        self.remark = remark
        self._remarks: set[str] = set()
        self._sessions: dict[int, Session] = {}

    @cached_property
    def config(self) -> ClusterConfig:
        config = load_config(self._kubeconfig, self._context)
        config.namespace = self._job_namespace or config.namespace
        return config

    @property
    def session(self) -> Session:
        """A child that was forked has its parent's session, but not the thread that serves it."""
        if os.getpid() not in self._sessions:
            self._sessions.setdefault(os.getpid(), Session(self.config))
        return self._sessions[os.getpid()]

    def call(self, request: Callable[[Api], Awaitable[T]]) -> T:
        """Run `request`. A missing right has the exit code of a scheduler that cannot be used."""
        return self.session.run(request(self.session.api), if_denied=os.EX_UNAVAILABLE)

    def remark_once(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.add(text)
            self.remark(text)

    def user_name(self) -> str:
        """Return who the API server takes this user for. Every account may ask that."""
        return self._user_name

    @cached_property
    def _user_name(self) -> str:
        async def ask(api: Api) -> str:
            review = await api.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
            return str(json.loads(review)["status"]["userInfo"]["username"])[-MAX_VALUE_LENGTH:]

        return self.call(ask)

    def parse_id(self, job_id: str) -> Name:
        first, slash, rest = job_id.partition("/")
        word, dot, _ = first.partition(".")
        if slash and dot and (kind := kind_named(word)):  # kubectl prints job.batch/NAME.
            pod_name = Name(self.config.namespace, f"{kind}/{rest}")
        elif slash:
            pod_name = Name(first, rest)
        else:
            pod_name = Name(self.config.namespace, job_id)
        # An empty name, or one of dots, would lead to another path of the API.
        if not pod_name.is_gang and not all(word.strip(".") for word in pod_name):
            raise UserError(f"'{job_id}' names no pod or job. Write NAME or NAMESPACE/NAME.")
        return pod_name


def refuse(action: str, advice: str) -> NoReturn:
    raise UserError(f"this command cannot {action} on Kubernetes. {advice}.")
