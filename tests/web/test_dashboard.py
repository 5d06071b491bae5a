"""The dashboard of a real server, in a real browser."""

import http.client
import socket
from urllib.parse import urlsplit

import psutil
from playwright.sync_api import expect

from tests.support import assert_refused, eventually, free_port
from tests.web.viewer import Viewer

expect.set_options(timeout=120_000)


def fetch(link, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(link).port)
    connection.request(method, path, headers=headers)
    answer = connection.getresponse()
    found = answer.status, answer.read().decode()
    connection.close()
    return found


def link_of(machine):
    return machine.giveway("dashboard").stdout.strip()


def test_it_needs_its_token_and_its_host_and_only_reads(machine):
    machine.serve().submit("sleep 1000 # hush", environment={"SECRET": "hush"}).reaches("running")
    link = link_of(machine)
    token = {"Authorization": f"Bearer {link.partition('=')[2]}"}

    for path in (
        "/",
        "/?token=",
        "/?token=%FF",
        "/scene.json",
        "/history.json",
        "/map.js",
        "/nothing",
    ):
        assert fetch(link, path)[0] == fetch(link, path, Authorization="Bearer no")[0] == 401
    for host in ("example.com", "127.0.0.1.example.com", "localhost:x", ""):
        assert fetch(link, "/scene.json", Host=host, **token)[0] in (400, 421)
    assert fetch(link, "/scene.json", Host="localhost:9", **token)[0] == 200
    assert fetch(link, "/scene.json", "POST", **token)[0] == 405
    eventually(lambda: fetch(link, "/history.json", **token)[0] == 200)
    assert (
        "hush"
        not in fetch(link, "/scene.json", **token)[1] + fetch(link, "/history.json", **token)[1]
    )
    listening = psutil.Process(machine.server.pid).net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_a_token_whose_port_was_taken_is_given_up(machine):
    old = Viewer(link_of(machine.serve()))
    machine.kill_server()

    with socket.create_server(("127.0.0.1", urlsplit(old.address).port)):
        machine.start_again()
        link = link_of(machine)

    assert fetch(link, "/pulse.json", Authorization=f"Bearer {old.token}")[0] == 401
    assert Viewer(link).get("/pulse.json")[0] == 200
    machine.kill_server()
    machine.start_again()
    assert link_of(machine) == link


def test_the_routes_of_the_first_release_keep_their_keys(machine):
    machine.serve(gpus=1, policy="teams: {ops: {guarantee: 1}}")
    for _ in range(7):
        machine.submit("sleep 1000", "--team ops")
    viewer = Viewer(link_of(machine))

    eventually(lambda: len(viewer.json("/scene.json")["queue"]) == 6)
    eventually(lambda: viewer.get("/history.json")[0] == 200)

    assert viewer.json("/scene.json")["teams"][0].keys() >= {"used", "limit", "protected", "spare"}
    history = viewer.json("/history.json")
    assert history.keys() == {"series", "step", "notices", "month", "saving_rule"}
    assert history["month"].keys() >= {"since", "until", "lines", "total"}


def test_its_link_outlasts_a_restart_and_a_port_in_use_is_named(machine):
    port = free_port()
    flags = ["--virtual-gpus=1", f"--dashboard=:{port}", "--dashboard-host=gpus.example.com"]
    links = []
    for _ in range(2):
        server = machine.start("serve", *flags)
        links.append(eventually(lambda: machine.attempt("dashboard").stdout.strip()))
        path = f"/?{urlsplit(links[-1]).query}"
        assert fetch(links[-1], path, Host="gpus.example.com")[0] == 303
        other = machine.attempt("serve", *flags, environment={"GIVEWAY_HOME": str(machine.work)})
        assert_refused(other, "--dashboard", "in use")
        machine.giveway("stop")
        server.wait()

    assert links[0] == links[1]
