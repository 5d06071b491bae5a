"""This module supplies tokens and certificates, and renews them as they expire or are refused.

The official client's loader is not used: it does not read a rotated token file again, and goes
on with no credentials when a plugin fails.
"""

import asyncio
import base64
import json
import math
import os
import ssl
import subprocess
import threading
import time
from datetime import datetime
from typing import NamedTuple

import msgspec

from giveway._kube.client.kubeconfig import ClusterConfig, ExecPlugin
from giveway._kube.objects.meta import ApiStruct
from giveway._protocol.memfd import memory_file
from giveway._protocol.secret_files import read_secret

_REREAD_INTERVAL = 60.0
_RENEW_BEFORE_EXPIRY = 60.0
_MIN_RENEW_INTERVAL = 1.0
_PLUGIN_TIMEOUT = 60.0


class CredentialError(Exception):
    """The credentials could not be read, or their plugin failed."""


class AuthInfo(NamedTuple):
    """This is what authenticates a request. Its times are on the monotonic clock."""

    headers: list[tuple[str, str]]
    tls: ssl.SSLContext
    made_at: float
    expires_at: float


class _ExecCredentialStatus(ApiStruct):
    """These are the credentials that a plugin has issued."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None

    def seconds_until_renewal(self) -> float:
        if self.expiration_timestamp is None:
            return math.inf
        left = self.expiration_timestamp.timestamp() - time.time()
        return max(left - _RENEW_BEFORE_EXPIRY, left / 2, _MIN_RENEW_INTERVAL)


class _ExecCredential(ApiStruct):
    """This is what a plugin prints."""

    status: _ExecCredentialStatus


class Credentials:
    """This keeps the current AuthInfo for one cluster. Several threads may share it."""

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self._lock = threading.Lock()
        self._auth: AuthInfo | None = None
        self._tls: ssl.SSLContext | None = None
        self._tls_inputs: tuple[bytes, ...] = ()

    async def auth_info(self) -> AuthInfo:
        return self._unexpired() or await asyncio.to_thread(self._renew)

    def invalidate(self, auth: AuthInfo) -> None:
        """Have credentials that the server has refused renewed, unless they have been already."""
        if self._auth is auth:
            self._auth = auth._replace(expires_at=auth.made_at + _MIN_RENEW_INTERVAL)

    def _unexpired(self) -> AuthInfo | None:
        auth = self._auth
        return auth if auth and time.monotonic() < auth.expires_at else None

    def _renew(self) -> AuthInfo:
        with self._lock:
            try:
                self._auth = self._unexpired() or self._load()
            except (OSError, ValueError) as error:
                raise CredentialError(f"cannot read the credentials: {error}") from None
            return self._auth

    def _load(self) -> AuthInfo:
        user = self.config.user
        token = read_secret(user.token_file).decode().strip() if user.token_file else user.token
        certificate = user.client_certificate_data or _read_file(user.client_certificate)
        key = user.client_key_data or _read_file(user.client_key)
        lifetime = _REREAD_INTERVAL
        if user.exec and not token:
            issued = self._run_plugin(user.exec)
            token = issued.token
            if issued.client_certificate_data:
                certificate = issued.client_certificate_data.encode()
                key = issued.client_key_data.encode()
            lifetime = issued.seconds_until_renewal()

        headers = user.impersonation_headers()
        if token:
            headers.append(("Authorization", f"Bearer {token}"))
        elif user.username:
            pair = f"{user.username}:{user.password or ''}".encode()
            headers.append(("Authorization", f"Basic {base64.b64encode(pair).decode()}"))
        if not all(value.isprintable() for _, value in headers):
            raise ValueError("the token, or the user to act as, is not one line of text")
        now = time.monotonic()
        return AuthInfo(headers, self._tls_context(certificate, key), now, now + lifetime)

    def _tls_context(self, certificate: bytes, key: bytes) -> ssl.SSLContext:
        """Return the same context while its inputs are the same, so that connections are kept."""
        server = self.config.server
        authority = server.certificate_authority_data or _read_file(server.certificate_authority)
        inputs = (authority, certificate, key)
        if self._tls and self._tls_inputs == inputs:
            return self._tls
        context = ssl.create_default_context(cadata=authority.decode() or None)
        # Older clusters' authorities lack an extension that Python 3.13 began to require.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if server.insecure_skip_tls_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        if certificate:
            with memory_file(certificate + b"\n" + key) as file:
                context.load_cert_chain(f"/dev/fd/{file.fileno()}")
        self._tls = context
        self._tls_inputs = inputs
        return context

    def _run_plugin(self, plugin: ExecPlugin) -> _ExecCredentialStatus:
        """Run a plugin. As with kubectl, it may print a link to sign in at, or ask for a code."""
        name = f"the kubeconfig's plugin '{plugin.command}'"
        is_interactive = plugin.interactive_mode != "Never" and os.isatty(0)
        if plugin.interactive_mode == "Always" and not is_interactive:
            raise CredentialError(f"{name} needs a terminal")
        spec: dict[str, object] = {"interactive": is_interactive}
        if plugin.provide_cluster_info:
            spec["cluster"] = self.config.server.cluster_info()
        request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        variables = {entry.get("name", ""): entry.get("value", "") for entry in plugin.env or ()}
        try:
            process = subprocess.run(
                [plugin.command, *(plugin.args or ())],
                env=os.environ | variables | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
                stdin=None if is_interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                # Someone who can see its prompt may take as long as they need.
                timeout=None if os.isatty(2) else _PLUGIN_TIMEOUT,
            )
        except (FileNotFoundError, PermissionError):
            hint = " ".join((plugin.install_hint or "Install it").split()).rstrip(".")
            raise CredentialError(f"{name} cannot be run. {hint}") from None
        except subprocess.TimeoutExpired:
            raise CredentialError(f"{name} did not answer in {_PLUGIN_TIMEOUT:g} s") from None
        if process.returncode:
            raise CredentialError(f"{name} failed with exit code {process.returncode}")
        try:
            return msgspec.json.decode(process.stdout, type=_ExecCredential).status
        except msgspec.MsgspecError:
            raise CredentialError(f"{name} printed no ExecCredential") from None


def _read_file(path: str | None) -> bytes:
    return read_secret(path) if path else b""
