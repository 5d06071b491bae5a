"""These tests connect to a real API server, with each kind of credentials."""

import asyncio
import base64
import json
import os
import sys
import urllib.request

import pytest

from giveway._kube.client import kubeconfig
from giveway._kube.client.api import Api
from giveway._kube.client.credentials import Credentials
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import HOME
from tests.support import assert_refused, eventually, free_port, giveway
from tests.tinyproxy import NOT_LOOPBACK, PASSWORD, Tinyproxy

PLUGIN = """
import json, os, pathlib, sys
request = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
pathlib.Path(sys.argv[1], "asked").write_text(json.dumps([request, os.environ.get("AWS_PROFILE")]))
status = json.loads(pathlib.Path(sys.argv[1], "issue").read_text())
print(json.dumps({"apiVersion": request["apiVersion"], "kind": "ExecCredential", "status": status}))
"""


def plugin(folder, **fields):
    command = {"command": sys.executable, "args": ["-c", PLUGIN, str(folder)]}
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", **command, **fields}}


def encoded(blob):
    return base64.b64encode(blob.bytes()).decode()


def revocable_token(cluster, name):
    """A token of the chart's account, and a way to end it."""
    secret = cluster.api.create("secrets", {"metadata": {"generateName": name}}, HOME)["metadata"]
    bound = {"apiVersion": "v1", "kind": "Secret", "name": secret["name"], "uid": secret["uid"]}
    token = cluster.plane.token_of(boundObjectRef=bound)

    def is_refused():
        try:
            cluster.plane.client(token).get("/api")
        except Exception as refusal:
            return refusal.status == 401

    def revoke():
        path = path_of("secrets", HOME, secret["name"])
        cluster.api.delete(path)
        eventually(is_refused)

    return token, revoke


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "plugin"])
def test_rotated_token_is_picked_up(cluster, tmp_path, source):
    def issue(token):
        (tmp_path / "token").write_text(token + "\n")
        (tmp_path / "issue").write_text(json.dumps({"token": token}))

    old, revoke = revocable_token(cluster, "old")
    issue(old)
    user = {"tokenFile": str(tmp_path / "token")} if source == "file" else plugin(tmp_path)
    cluster.add_nodes(1).serve(kubeconfig=cluster.plane.write_kubeconfig("rotating", user))
    cluster.submit("before").runs()

    issue(cluster.plane.token_of())
    revoke()

    cluster.submit("after").runs()


AS_CLOUDS_WRITE_IT = {
    "eks": {"env": [{"name": "AWS_PROFILE", "value": "ml"}]},
    "gke": {"installHint": "Install\n  it", "provideClusterInfo": True},
    "aks": {"env": None, "interactiveMode": "IfAvailable", "provideClusterInfo": False},
}


@pytest.mark.parametrize("cloud", AS_CLOUDS_WRITE_IT)
def test_kubeconfigs_with_exec_plugins_work(cluster, tmp_path, cloud):
    plane = cluster.plane
    issued = {"token": plane.token_of(), "expirationTimestamp": "2099-01-01T00:00:00Z"}
    (tmp_path / "issue").write_text(json.dumps(issued))
    authority = {
        "certificate-authority": None,
        "certificate-authority-data": encoded(plane.authority.cert_pem),
    }
    path = plane.write_kubeconfig(cloud, plugin(tmp_path, **AS_CLOUDS_WRITE_IT[cloud]), **authority)

    cluster.add_nodes(1).serve(kubeconfig=path)

    cluster.submit("p").runs()
    request, profile = json.loads((tmp_path / "asked").read_text())
    assert (profile == "ml", "cluster" in request["spec"]) == (cloud == "eks", cloud == "gke")


def asking_plugin(token, **fields):
    script = (
        "echo 'Your code:' >&2; read code; test x$code = x1234 || exit 3; "
        f"echo '{json.dumps({'status': {'token': token}})}'"
    )
    return {"exec": {"apiVersion": "v1", "command": "sh", "args": ["-c", script], **fields}}


def test_plugin_can_ask_its_user(cluster):
    plane = cluster.add_nodes(1).plane
    path = plane.write_kubeconfig("asking", asking_plugin(plane.token_of()))
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"1234\n")

    answered = giveway("audit", "--kubeconfig", path, "--json", stdin=terminal)
    unanswered = giveway("audit", "--kubeconfig", path, input="")

    os.close(keyboard)
    os.close(terminal)
    assert answered.returncode == 0, answered.stderr
    assert answered.stderr.startswith("Your code:")
    assert unanswered.stderr.count("Your code:") == 1
    assert "failed with exit code 3" in unanswered.stderr


def test_plugin_that_must_ask_is_refused_without_a_terminal(plane):
    path = plane.write_kubeconfig("must-ask", asking_plugin("", interactiveMode="Always"))

    done = giveway("audit", "--kubeconfig", path, input="")

    assert_refused(done, "'sh' needs a terminal", exit_code=69)


def test_api_server_is_reached_through_the_environments_proxy(cluster, tmp_path):
    plane = cluster.add_nodes(1).plane
    elsewhere = {"server": f"https://{NOT_LOOPBACK}:{plane.port}", "tls-server-name": "127.0.0.1"}
    path = plane.write_kubeconfig("proxied", {"token": plane.token_of()}, **elsewhere)

    def audit(proxy_url):
        environment = os.environ | {"HTTPS_PROXY": proxy_url}
        return giveway("audit", "--kubeconfig", path, env=environment)

    with Tinyproxy(tmp_path) as proxy:
        done = audit(proxy.url)
        assert f"CONNECT {NOT_LOOPBACK}:{plane.port}" in proxy.log
        refused = audit(proxy.url.replace(PASSWORD, "wrong-secret"))

    assert done.returncode == 0, done.stderr
    assert_refused(refused, "through the proxy 127.0.0.1:", "the proxy answers 40", exit_code=69)
    assert "wrong-secret" not in refused.stderr


def test_admin_needs_no_chart_and_may_use_a_client_certificate(cluster):
    admin = cluster.plane.authority.issue_cert(
        "admin", common_name="admin", organization_name="system:masters"
    )
    user = {
        "client-certificate-data": encoded(admin.cert_chain_pems[0]),
        "client-key-data": encoded(admin.private_key_pem),
    }
    port = free_port()
    home = f"--namespace={cluster.namespace()}-own"

    cluster.add_nodes(1).serve(
        home,
        f"--health=127.0.0.1:{port}",
        kubeconfig=cluster.plane.write_kubeconfig("certificate", user),
    )

    cluster.submit("p").runs()
    assert urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz").status == 200
    eventually(
        lambda: "8 GPUs" in giveway("status", home, "--kubeconfig", cluster.plane.kubeconfig).stdout
    )


@pytest.mark.slow
def test_each_way_of_failing_to_connect_gets_one_message(cluster, tmp_path):
    plane = cluster.plane
    (tmp_path / "list.yaml").write_text("- a list")
    tenant = {"token": plane.token_of("default", cluster.namespace())}
    absent = {"exec": {"apiVersion": "v1", "command": "no-such-plugin", "installHint": "Get it."}}
    failing = {"exec": {"apiVersion": "v1", "command": "false"}}
    cases = [
        (tmp_path / "absent", 2, "No such file"),
        (tmp_path / "list.yaml", 2, "not a kubeconfig"),
        (
            plane.write_kubeconfig("c1", {"token": "wrong"}),
            69,
            "Check the kubeconfig's credentials",
        ),
        (plane.write_kubeconfig("c2", tenant), 69, 'cannot list resource "pods"'),
        (plane.write_kubeconfig("c3", absent), 69, "'no-such-plugin' cannot be run. Get it."),
        (plane.write_kubeconfig("c4", failing), 69, "failed with exit code 1"),
        (
            plane.write_kubeconfig("c5", {}, server=f"https://127.0.0.1:{free_port()}"),
            69,
            "Cannot connect",
        ),
        (
            plane.write_kubeconfig("c6", tenant, **{"certificate-authority": None}),
            69,
            "certificate verify",
        ),
    ]

    for path, exit_code, phrase in cases:
        done = giveway("serve", "--kubernetes", "--kubeconfig", path)
        assert_refused(done, phrase, exit_code=exit_code)
    assert_refused(
        giveway("serve", "--kubeconfig", plane.kubeconfig, "--context", "tset"), "'test'?"
    )
    assert_refused(giveway("serve", "--shadow"), "Add --kubernetes")


def test_in_a_pod_the_service_account_is_used(tmp_path, monkeypatch):
    for name in ("token", "namespace"):
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")

    target = kubeconfig.load_config(None)

    assert target.server.server == "https://[::1]:6443"
    assert target.user.token_file == str(tmp_path / "token")


def test_the_server_sees_all_of_an_impersonated_user(cluster):
    admin = json.loads(cluster.plane.kubeconfig.read_text())["users"][0]["user"]
    extra = {"example.com/site": ["a", "b"]}
    other = {"as": "ann", "as-uid": "7", "as-groups": ["ml", "ops"], "as-user-extra": extra}
    config = kubeconfig.load_config(cluster.plane.write_kubeconfig("other", admin | other))

    async def guard():
        return 60

    async def who_am_i():
        async with Api(Credentials(config), guard) as api:
            return await api.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})

    assert json.loads(asyncio.run(who_am_i()))["status"]["userInfo"] == {
        "username": "ann",
        "uid": "7",
        "groups": ["ml", "ops", "system:authenticated"],
        "extra": extra,
    }
