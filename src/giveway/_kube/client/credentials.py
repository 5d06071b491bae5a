"""Tokens and certificates, renewed as they expire or are refused.

The official client's loader is not used: it does not read a rotated token file again, and goes
on with no credentials when a plugin fails.
"""

import asyncio
import json
import os
import ssl
import subprocess
import threading
import time
from datetime import datetime
from typing import NamedTuple

import msgspec

from giveway._kube.client.kubeconfig import ClusterConfig, Plugin
from giveway._kube.objects.meta import ApiStruct
from giveway._protocol.memfd import memory_file
from giveway._protocol.secret_files import read_secret

_READ_FILES_EVERY = 60.0
_RENEW_BEFORE = 60.0
_RENEW_AT_MOST_EVERY = 1.0
_PLUGIN_WITHIN = 60.0


class CredentialError(Exception):
    pass


class AuthInfo(NamedTuple):
    headers: dict[str, str]
    tls: ssl.SSLContext
    made_at: float
    good_until: float


class _Issued(ApiStruct):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _PluginOutput(ApiStruct):
    status: _Issued


class Credentials:
    """One of these may serve several threads."""

    def __init__(self, target: ClusterConfig) -> None:
        self.config = target
        self._lock = threading.Lock()
        self._proof: AuthInfo | None = None
        self._tls: tuple[object, ssl.SSLContext] | None = None

    async def auth_info(self) -> AuthInfo:
        return self._usable() or await asyncio.to_thread(self._renew)

    def invalidate(self, proof: AuthInfo) -> None:
        if self._proof is proof:
            self._proof = proof._replace(good_until=proof.made_at + _RENEW_AT_MOST_EVERY)

    def _usable(self) -> AuthInfo | None:
        proof = self._proof
        return proof if proof and time.monotonic() < proof.good_until else None

    def _renew(self) -> AuthInfo:
        with self._lock:
            try:
                self._proof = self._usable() or self._make()
            except (OSError, ValueError) as error:
                raise CredentialError(f"cannot read the credentials: {error}") from None
            return self._proof

    def _make(self) -> AuthInfo:
        user, lasts = self.config.user, _READ_FILES_EVERY
        token = read_secret(user.token_file).decode().strip() if user.token_file else user.token
        certificate = user.client_certificate_data or _content(user.client_certificate)
        key = user.client_key_data or _content(user.client_key)
        if user.exec and not token:
            issued = self._run(user.exec)
            token = issued.token
            if issued.client_certificate_data:
                certificate = issued.client_certificate_data.encode()
                key = issued.client_key_data.encode()
            expiry = issued.expiration_timestamp
            left = expiry.timestamp() - time.time() if expiry else float("inf")
            lasts = max(left - _RENEW_BEFORE, left / 2, _RENEW_AT_MOST_EVERY)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        if user.impersonate:
            headers["Impersonate-User"] = user.impersonate
        if not all(value.isprintable() for value in headers.values()):
            raise ValueError("the token, or the user to act as, is not one line of text")
        now = time.monotonic()
        return AuthInfo(headers, self._context(certificate, key), now, now + lasts)

    def _context(self, certificate: bytes, key: bytes) -> ssl.SSLContext:
        """The same context while its inputs are the same, so that connections are kept."""
        server = self.config.server
        authority = server.certificate_authority_data or _content(server.certificate_authority)
        inputs = (authority, certificate, key)
        if self._tls and self._tls[0] == inputs:
            return self._tls[1]
        context = ssl.create_default_context(cadata=authority.decode() or None)
        # Older clusters' authorities lack an extension that Python 3.13 began to require.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if server.insecure_skip_tls_verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificate:
            with memory_file(certificate + b"\n" + key) as file:
                context.load_cert_chain(f"/dev/fd/{file.fileno()}")
        self._tls = (inputs, context)
        return context

    def _run(self, plugin: Plugin) -> _Issued:
        spec: dict[str, object] = {"interactive": False}
        if plugin.provide_cluster_info:
            spec["cluster"] = self.config.server.for_plugins()
        request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        extra = {each.get("name", ""): each.get("value", "") for each in plugin.env or ()}
        name = f"the kubeconfig's plugin '{plugin.command}'"
        try:
            done = subprocess.run(
                [plugin.command, *(plugin.args or ())],
                env=os.environ | extra | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PLUGIN_WITHIN,
            )
        except (FileNotFoundError, PermissionError):
            hint = " ".join((plugin.install_hint or "Install it").split()).rstrip(".")
            raise CredentialError(f"{name} cannot be run. {hint}") from None
        except subprocess.TimeoutExpired:
            raise CredentialError(f"{name} did not answer in {_PLUGIN_WITHIN:g} s") from None
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())[-300:]
            raise CredentialError(f"{name} failed: {said or f'exit code {done.returncode}'}")
        try:
            return msgspec.json.decode(done.stdout, type=_PluginOutput).status
        except msgspec.MsgspecError:
            raise CredentialError(f"{name} printed no ExecCredential") from None


def _content(path: str | None) -> bytes:
    return read_secret(path) if path else b""
