"""The proxy is chosen as kubectl chooses it."""

import os

import pytest

from giveway._protocol.errors import UserError
from giveway._protocol.http_proxy import proxy_for

PROXY = "http://proxy.example:3128"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    no_proxy = ".svc, internal.example,10.96.0.0/12,fd00::/8,192.0.2.1"
    monkeypatch.setattr(os, "environ", {"HTTPS_PROXY": PROXY, "NO_PROXY": no_proxy})


@pytest.mark.parametrize(
    "url", ["https://api.example", "https://10.0.0.1:6443", "https://u:p@not-internal.example"]
)
def test_through_the_proxy(url):
    assert proxy_for(url) == PROXY


@pytest.mark.parametrize(
    "url",
    [
        "http://api.example",
        "https://localhost:6443",
        "https://127.0.0.1:6443",
        "https://[::1]:6443",
        "https://10.96.0.1:443",
        "https://[fd00::1]:443",
        "https://192.0.2.1:6443",
        "https://u:p@prometheus.monitoring.svc:9090",
        "https://api.internal.example",
    ],
)
def test_directly(url):
    assert proxy_for(url) is None


def test_a_stated_proxy_comes_first_and_needs_no_scheme():
    assert proxy_for("https://localhost", "other.example:80") == "http://other.example:80"


def test_socks_is_refused_by_name():
    with pytest.raises(UserError, match="'socks5' is not supported"):
        proxy_for("https://api.example", "socks5://proxy.example:1080")
