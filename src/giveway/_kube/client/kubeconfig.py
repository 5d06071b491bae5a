"""Where the cluster is, and how to prove who we are: from a kubeconfig, or from inside a pod."""

import base64
import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from giveway._policy.bounded_yaml import YamlLimitError, load_yaml
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line
from giveway._protocol.text import decode_text

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_LARGEST_FILE, _LONGEST_VALUE = 16 << 20, 1 << 20
_LONGEST_NAME = 253


class _Kebab(Struct, rename="kebab"):
    pass


class Server(_Kebab):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: bytes | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None

    def for_plugins(self) -> dict[str, Any]:
        authority = self.certificate_authority_data
        if self.certificate_authority and not authority:
            authority = Path(self.certificate_authority).read_bytes()
        return {
            "server": self.server,
            "certificate-authority-data": base64.b64encode(authority or b"").decode(),
            "insecure-skip-tls-verify": self.insecure_skip_tls_verify,
        }


class Plugin(Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[dict[str, str]] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool = False


class User(_Kebab):
    token: str | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: bytes | None = None
    client_key: str | None = None
    client_key_data: bytes | None = None
    exec: Plugin | None = None
    auth_provider: dict[str, Any] | None = None
    impersonate: str | None = msgspec.field(default=None, name="as")


class ClusterConfig(Struct):
    """`namespace` is the one that kubectl would use."""

    server: Server
    user: User
    namespace: str


def in_a_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and (SERVICE_ACCOUNT / "token").exists()


def load_config(kubeconfig: Path | None, context: str | None = None) -> ClusterConfig:
    """The named file; else KUBECONFIG; else this pod's account; else ~/.kube/config."""
    if kubeconfig:
        return _from_files([kubeconfig], context)
    if listed := [Path(p) for p in os.environ.get("KUBECONFIG", "").split(os.pathsep) if p]:
        return _from_files([path for path in listed if path.exists()] or listed, context)
    if in_a_pod():
        host = os.environ["KUBERNETES_SERVICE_HOST"]
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        address = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        return ClusterConfig(
            Server(address, str(SERVICE_ACCOUNT / "ca.crt")),
            User(token_file=str(SERVICE_ACCOUNT / "token")),
            (SERVICE_ACCOUNT / "namespace").read_text().strip(),
        )
    return _from_files([Path.home() / ".kube" / "config"], context)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise UserError(f"{path}: larger than {_LARGEST_FILE >> 20} MiB. Is this a kubeconfig?")
        document = load_yaml(decode_text(content), YAML(typ="safe", pure=True), _LONGEST_VALUE)
    except YamlLimitError as error:
        raise UserError(f"{path}, line {error.line}: {error}") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Name one with --kubeconfig.") from None
    except YAMLError as error:
        # The parser's own message would quote the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{place}: this is not valid YAML. Mend it.") from None
    if not isinstance(document, dict):
        raise UserError(f"{path}: this is not a kubeconfig. Name one with --kubeconfig.")
    return document


def _from_files(paths: list[Path], context_name: str | None) -> ClusterConfig:
    documents = [(path, _read(path)) for path in paths]

    def named(what: str, name: object) -> tuple[Path, dict[str, Any]]:
        """Of several files, the first to define a name wins."""
        known = {
            _name(item.get("name")): (path, item.get(what))
            for path, document in reversed(documents)
            if isinstance(items := document.get(f"{what}s"), list)
            for item in items
            if isinstance(item, dict)
        }
        if _name(name) not in known:
            wanted = _name(name)[:_LONGEST_NAME]
            said = f"there is no {what} '{wanted}'. {suggest(wanted, known)}"
            raise UserError(f"{paths[0]}: {one_line(said)}")
        path, found = known[_name(name)]
        return path, found if isinstance(found, dict) else {}

    current = (document.get("current-context") for _, document in documents)
    context_name = context_name or next(filter(None, current), None)
    if not context_name:
        raise UserError(f"{paths[0]}: it has no current-context. Name one with --context.")
    path, context = named("context", context_name)
    try:
        path, raw = named("cluster", context.get("cluster"))
        server = msgspec.convert(raw, Server)
        _resolve(server, path, "certificate_authority")
        path, raw = named("user", context["user"]) if context.get("user") else (path, {})
        user = msgspec.convert(raw, User)
    except ValueError as error:
        said = f"in context '{context_name}': {error}. Mend it."
        raise UserError(f"{path}: {one_line(said)}") from None
    _resolve(user, path, "token_file", "client_certificate", "client_key")
    if user.exec and "/" in user.exec.command:
        _resolve(user.exec, path, "command")
    if user.auth_provider:
        raise UserError(f"{path}: auth-provider is not supported. Use an exec plugin, or a token.")
    return ClusterConfig(server, user, _name(context.get("namespace")) or "default")


def _name(raw: object) -> str:
    """A list is no name, and by aliases, its text could be far longer than the file."""
    return "" if raw is None or isinstance(raw, dict | list | tuple | set) else str(raw)


def _resolve(struct: Struct, kubeconfig: Path, *fields: str) -> None:
    """Paths are relative to the file that states them."""
    for name in fields:
        if value := getattr(struct, name):
            setattr(struct, name, str(kubeconfig.absolute().parent / value))
