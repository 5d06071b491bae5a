"""This module finds a cluster's address and credentials, in a kubeconfig or from inside a pod.

lightkube's reader is not used. It does not merge the files in KUBECONFIG, it drops `proxy-url`,
`tls-server-name` and `as` in silence, and its errors quote lines that may hold secrets.
"""

import base64
import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct
from ruamel.yaml.error import YAMLError

from giveway._policy.bounded_yaml import YamlLimitError, advice_on_syntax, load_yaml
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line
from giveway._text import decode_text

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_MAX_FILE_BYTES = 16 << 20
_MAX_VALUE_LENGTH = 1 << 20
_MAX_NAME_LENGTH = 253


class ClusterEndpoint(Struct, rename="kebab"):
    """This is a kubeconfig's `cluster`: the API server's address, and how to trust it."""

    server: str
    certificate_authority: str | None = None
    certificate_authority_data: bytes | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None

    def cluster_info(self) -> dict[str, Any]:
        """Return what a plugin with `provideClusterInfo` is told."""
        authority = self.certificate_authority_data
        if self.certificate_authority and not authority:
            authority = Path(self.certificate_authority).read_bytes()
        return {
            "server": self.server,
            "certificate-authority-data": base64.b64encode(authority or b"").decode(),
            "insecure-skip-tls-verify": self.insecure_skip_tls_verify,
        }


class ExecPlugin(Struct, rename="camel"):
    """An exec plugin is a program that prints credentials, as clouds' kubeconfigs use."""

    api_version: str
    command: str
    args: list[str] | None = None
    env: list[dict[str, str]] | None = None
    install_hint: str | None = None
    interactive_mode: str = "IfAvailable"
    """Whether it reads from the terminal: Never, IfAvailable or Always."""
    provide_cluster_info: bool = False


class User(Struct, rename="kebab"):
    """This is a kubeconfig's `user`: a token, a client certificate, a plugin or a password."""

    token: str | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: bytes | None = None
    client_key: str | None = None
    client_key_data: bytes | None = None
    exec: ExecPlugin | None = None
    auth_provider: dict[str, Any] | None = None
    impersonate: str | None = msgspec.field(default=None, name="as")
    as_uid: str | None = None
    as_groups: list[str] | None = None
    as_user_extra: dict[str, list[str]] | None = None
    username: str | None = None
    password: str | None = None

    def impersonation_headers(self) -> list[tuple[str, str]]:
        headers = [("Impersonate-User", self.impersonate), ("Impersonate-Uid", self.as_uid)]
        headers += [("Impersonate-Group", group) for group in self.as_groups or ()]
        for key, values in (self.as_user_extra or {}).items():
            headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
        return [(name, value) for name, value in headers if value]


class ClusterConfig(Struct):
    """This is all that is needed to connect to one cluster."""

    server: ClusterEndpoint
    user: User
    namespace: str
    """The one that kubectl would use."""


def load_config(kubeconfig: Path | None, context: str | None = None) -> ClusterConfig:
    """Read the named file; else those in KUBECONFIG; else this pod's account; else the default."""
    if kubeconfig:
        return _from_files([kubeconfig], context)
    listed = [Path(name) for name in os.environ.get("KUBECONFIG", "").split(os.pathsep) if name]
    if listed:
        existing = [path for path in listed if path.exists()]
        return _from_files(existing or listed, context)
    if "KUBERNETES_SERVICE_HOST" in os.environ and (SERVICE_ACCOUNT / "token").exists():
        return _from_service_account()
    return _from_files([Path.home() / ".kube" / "config"], context)


def _from_service_account() -> ClusterConfig:
    address = os.environ["KUBERNETES_SERVICE_HOST"]
    if ":" in address:
        address = f"[{address}]"
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return ClusterConfig(
        ClusterEndpoint(f"https://{address}:{port}", str(SERVICE_ACCOUNT / "ca.crt")),
        User(token_file=str(SERVICE_ACCOUNT / "token")),
        (SERVICE_ACCOUNT / "namespace").read_text().strip(),
    )


class _Section(NamedTuple):
    """This is a whole kubeconfig, or one context, cluster or user in it, with its file."""

    path: Path
    fields: dict[str, Any]


def _from_files(paths: list[Path], context_name: str | None) -> ClusterConfig:
    files = [_Section(path, _read(path)) for path in paths]
    if not any(file.fields for file in files):
        raise UserError(f"{paths[0]}: it is empty, not a kubeconfig. Name one with --kubeconfig.")
    for file in files:
        context_name = context_name or file.fields.get("current-context")
    if not context_name:
        raise UserError(f"{paths[0]}: it has no current-context. Name one with --context.")

    path, context = _look_up(files, "context", context_name)
    try:
        path, fields = _look_up(files, "cluster", context.get("cluster"))
        server = msgspec.convert(fields, ClusterEndpoint)
        _make_absolute(server, path, "certificate_authority")
        user = User()
        if context.get("user"):
            path, fields = _look_up(files, "user", context["user"])
            user = msgspec.convert(fields, User)
    except ValueError as error:
        message = f"in context '{context_name}': {error}. Fix it."
        raise UserError(f"{path}: {one_line(message)}") from None

    _make_absolute(user, path, "token_file", "client_certificate", "client_key")
    if user.exec and "/" in user.exec.command:
        _make_absolute(user.exec, path, "command")
    if user.auth_provider:
        raise UserError(f"{path}: auth-provider is not supported. Use an exec plugin, or a token.")
    return ClusterConfig(server, user, _as_name(context.get("namespace")) or "default")


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise UserError(
                f"{path}: larger than {_MAX_FILE_BYTES >> 20} MiB. Is this a kubeconfig?"
            )
        document = load_yaml(decode_text(content), _MAX_VALUE_LENGTH)
    except YamlLimitError as error:
        raise UserError(f"{path}, line {error.line}: {error}") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Name one with --kubeconfig.") from None
    except YAMLError as error:
        # The parser's own message would quote the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        advice = advice_on_syntax(error)
        raise UserError(f"{path}{place}: this is not valid YAML. {advice}") from None
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise UserError(f"{path}: this is not a kubeconfig. Name one with --kubeconfig.")
    return document


def _look_up(files: list[_Section], kind: str, raw_name: object) -> _Section:
    """Return a context, cluster or user. Of several files, the first to define its name wins."""
    by_name: dict[str, _Section] = {}
    for file in reversed(files):
        items = file.fields.get(f"{kind}s")
        if not isinstance(items, list):
            continue
        for item in items:
            if isinstance(item, dict):
                fields = item[kind] if isinstance(item.get(kind), dict) else {}
                by_name[_as_name(item.get("name"))] = _Section(file.path, fields)
    name = _as_name(raw_name)
    if name not in by_name:
        name = name[:_MAX_NAME_LENGTH]
        message = f"there is no {kind} '{name}'. {suggest(name, by_name)}"
        raise UserError(f"{files[0].path}: {one_line(message)}")
    return by_name[name]


def _as_name(raw: object) -> str:
    # A collection is no name, and through YAML aliases its text could be far longer than the file.
    return "" if raw is None or isinstance(raw, dict | list | tuple | set) else str(raw)


def _make_absolute(struct: Struct, kubeconfig: Path, *fields: str) -> None:
    """Resolve the paths in some fields, which are relative to the file that states them."""
    for name in fields:
        if value := getattr(struct, name):
            setattr(struct, name, str(kubeconfig.absolute().parent / value))
