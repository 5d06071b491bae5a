"""A real Prometheus is read through what may stand before it: a proxy, a gateway or a frontend."""

import asyncio
import itertools
import json
import os
import socket
import time
from urllib.parse import parse_qsl, urlencode

import pytest

from giveway._protocol.errors import UserError
from giveway._sources.telemetry import prometheus as client
from giveway._sources.telemetry.prometheus import PrometheusAccess, QueryRange
from tests.prometheus import UTIL, Prometheus, Server, series
from tests.sources.test_kubernetes import lives, read_history
from tests.support import assert_refused, giveway
from tests.tinyproxy import NOT_LOOPBACK, Tinyproxy

NOW = int(time.time())
BUSY_AT = NOW - 600


def history():
    """One pod has two of a card's four time-slices. The card is busy for one sample."""
    # NOW is when the tests were collected, which may be long before this one runs.
    times = range(NOW - 3000, NOW + 3600, 30)
    pod = 'namespace="a",pod="p",uid="p"'
    shared = 'resource="nvidia_com_gpu_shared"'
    constants = {
        f'kube_pod_container_resource_requests{{{pod},container="c",{shared}}}': 2,
        f'kube_pod_info{{{pod},node="n1"}}': 1,
        f"kube_pod_created{{{pod}}}": NOW - 3000,
        f"kube_pod_status_scheduled_time{{{pod}}}": NOW - 2900,
        f"kube_pod_completion_time{{{pod}}}": NOW - 900,
        f'kube_node_status_allocatable{{node="n1",{shared}}}': 8,
        'kube_node_labels{node="n1",label_nvidia_com_gpu_replicas="4"}': 1,
    }
    samples = {name: [(at, value) for at in times] for name, value in constants.items()}
    samples[series(UTIL, "n1", 0)] = [(at, 90 if at == BUSY_AT else 0) for at in times]
    return samples


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), history=history()) as server:
        yield server


class Frontend(Server):
    """A Frontend relays queries. Like Thanos', it rounds their times down to the step."""

    def __init__(self, prometheus, refuse=lambda request, form: None, warnings=()):
        def answer(request):
            form = dict(
                parse_qsl(request.rfile.read(int(request.headers["Content-Length"])).decode())
            )
            if refusal := refuse(request, form):
                return refusal
            step = int(form["step"])
            form |= {key: int(form[key]) // step * step for key in ("start", "end")}
            body = json.loads(prometheus.get(request.path, urlencode(form).encode()))
            return 200, json.dumps(body | {"warnings": list(warnings)}).encode()

        super().__init__(answer)
        self.access = PrometheusAccess(f"http://{self.address}")


def read_telemetry(access, period):
    async def read():
        async with client.Prometheus(access) as session:
            return await session.read(period)

    return asyncio.run(read())


@pytest.fixture
def no_delays(monkeypatch):
    monkeypatch.setattr(client, "_RETRY_DELAYS", (0,) * len(client._RETRY_DELAYS))


def test_time_slices_count_as_fractions_and_a_frontend_loses_nothing(prometheus):
    with Frontend(prometheus) as frontend:
        found = read_history(frontend.access, window=86400 + 7)

    assert lives(found) == [("a/p", 0.5, 0, 100, 2000)]
    assert [len(node.devices) for node in found.fleet.nodes] == [2]
    assert found.doubts == []


def test_time_slices_of_unknown_size_and_partial_answers_are_noted(prometheus):
    def without_node_labels(request, form):
        return (200, b'{"status": "success"}') if "kube_node_labels" in form["query"] else None

    with Frontend(prometheus, without_node_labels, warnings=["a store is down"]) as frontend:
        found = read_history(frontend.access, window=7200)

    assert lives(found) == [("a/p", 2, 0, 100, 2000)]
    assert [doubt.kind for doubt in found.doubts] == ["cards-unknown", "jobs-missing"]
    assert "Prometheus warns: a store is down" in found.assumptions


@pytest.mark.parametrize(
    ("labels", "cards", "share"),
    [
        ({"count": "2", "replicas": "1"}, 2, 0.5),
        ({"count": "8", "product": "A30-MIG-1g.6gb"}, 2, 0.5),
    ],
    ids=["HAMi", "MIG single"],
)
def test_a_node_has_no_more_gpus_than_cards(tmp_path, labels, cards, share):
    stated = ",".join(f'label_nvidia_com_gpu_{key}="{value}"' for key, value in labels.items())
    samples = {
        name.replace("_shared", "").replace('label_nvidia_com_gpu_replicas="4"', stated): values
        for name, values in history().items()
    }

    with Prometheus(tmp_path, history=samples) as server:
        found = read_history(PrometheusAccess(server.url), window=7200)

    assert (found.fleet.gpus, found.records[0].request.gpus) == (cards, share)


@pytest.mark.parametrize("spans", [1, 3, 4, 9])
def test_a_frontend_moves_no_measurement_to_another_span(prometheus, spans):
    # The busy sample is in the last second, which rounding the times down would cut off.
    length = next(seconds for seconds in itertools.count(120) if BUSY_AT % seconds)
    period = QueryRange(BUSY_AT - spans * length, length, spans)

    with Frontend(prometheus) as frontend:
        telemetry = read_telemetry(frontend.access, period)

    [card] = telemetry.all_series()
    peaks = [card.stats[span].peaks[UTIL] for span in range(len(telemetry.spans))]
    assert (telemetry.spans[0][0], telemetry.spans[-1][1]) == (period.since, period.until)
    assert peaks == [0] * (len(peaks) - 1) + [90]


@pytest.mark.usefixtures("no_delays")
def test_a_busy_gateway_only_delays_things(prometheus):
    faults = iter([(429, b"slow down"), (502, b"<html>"), (503, b""), (504, b"<html>")])

    with Frontend(prometheus, lambda *_: next(faults, None)) as frontend:
        found = read_history(frontend.access, window=7200)

    assert len(found.records) == 1


@pytest.mark.usefixtures("no_delays")
def test_a_dropped_connection_is_made_again(prometheus):
    once = iter([True])

    def hang_up_once(request, form):
        if next(once, False):
            request.connection.shutdown(socket.SHUT_RDWR)

    with Frontend(prometheus, hang_up_once) as frontend:
        found = read_history(frontend.access, window=7200)

    assert len(found.records) == 1


@pytest.mark.usefixtures("no_delays")
def test_a_gateway_that_stays_down_is_named(prometheus):
    with (
        Frontend(prometheus, lambda *_: (502, b"<html>")) as frontend,
        pytest.raises(UserError, match="keeps answering 502"),
    ):
        read_history(frontend.access, window=7200)


def test_a_tenant_is_sent_in_a_header(prometheus):
    def needs_tenant(request, form):
        return None if request.headers["X-Scope-OrgID"] == "ml" else (401, b"no org id\n")

    with Frontend(prometheus, needs_tenant) as frontend:
        words = ["simulate", "--prometheus", frontend.access.url, "--window=2h"]
        refused = giveway(*words)
        done = giveway(*words, "--prometheus-header", "X-Scope-OrgID: ml")

    assert_refused(refused, "--prometheus-header X-Scope-OrgID=TENANT", exit_code=69)
    assert done.returncode == 0, done.stderr


def test_it_is_reached_through_the_environments_proxy(prometheus, tmp_path):
    url = prometheus.url.replace("127.0.0.1", NOT_LOOPBACK)

    with Tinyproxy(tmp_path) as proxy:
        environment = os.environ | {"HTTP_PROXY": proxy.url}
        done = giveway("simulate", "--prometheus", url, "--window=2h", env=environment)

    assert done.returncode == 0, done.stderr
    assert f"POST {url}/api/v1/query_range" in proxy.log
