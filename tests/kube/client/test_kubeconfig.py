"""These tests check how kubeconfigs are merged and refused. Nothing connects."""

import asyncio
import os

import pytest

from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import load_config
from giveway._protocol.errors import UserError

CLUSTER = """\
current-context: one
contexts: [{name: one, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
"""


def test_listed_files_are_merged_though_one_is_empty_or_ends_in_a_separator(tmp_path, monkeypatch):
    texts = {"a": "", "b": CLUSTER + "---\n", "c": "users: [{name: u, user: {token: hush}}]"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in texts))

    config = load_config(None)

    assert (config.server.server, config.user.token) == ("https://127.0.0.1:1", "hush")


def test_a_password_is_sent_as_basic_authentication(tmp_path):
    (tmp_path / "a").write_text(CLUSTER + "users: [{name: u, user: {username: a, password: b}}]")

    auth = asyncio.run(Credentials(load_config(tmp_path / "a")).auth_info())

    assert auth.headers == [("Authorization", "Basic YTpi")]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "it is empty"),
        ("token: hush\ntoken: hush-too", "line 2: .*there only once"),
        ("user:\n\ttoken: hush", "line 2: .*not tabs"),
        (f"{CLUSTER}---\ntoken: hush", "line 5: a second document"),
    ],
)
def test_an_error_names_the_cause_and_no_secret(tmp_path, text, said):
    (tmp_path / "a").write_text(text)

    with pytest.raises(UserError, match=said) as refusal:
        load_config(tmp_path / "a")

    assert "hush" not in str(refusal.value).removeprefix(str(tmp_path))
