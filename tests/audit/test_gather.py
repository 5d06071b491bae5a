"""These tests check where an audit reads from: options, a URL and a real Prometheus."""

import re
import shutil
import time
import urllib.error
from urllib.parse import urlencode

import pytest

from giveway._protocol.units import parse_duration
from tests.audit.dumps import audit, found_in, wasteful
from tests.prometheus import ENGINE, MEMORY, UTIL, Exporter, Prometheus, Server, series
from tests.support import assert_refused, giveway

HOUR = 3600
DAY = 86400
ODD_CLUSTER = 'a"}) or vector(1) # \\ é'


def samples(hours, value, until=0, every=60):
    """`value` takes the hours ago."""
    now = int(time.time())
    return [
        (now - ago, value(ago / HOUR))
        for ago in range(int(hours * HOUR), int(until * HOUR) - 1, -every)
    ]


def idle_time_of(finding):
    return parse_duration(re.search(r"for at least ([^,.]+)", finding["evidence"])[1])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "no NVIDIA GPU, and kubectl has no cluster"),
        (["--window=1d"], "needs --prometheus"),
        (["--prometheus=hush:9090"], "is not a URL"),
        (["--prometheus=https://127.0.0.1", "--prometheus-ca=absent"], "absent: No such file"),
        (["--price=cheap"], "is not a price"),
    ],
)
def test_bad_options(dump, words, said):
    if not words and shutil.which("nvidia-smi"):
        pytest.skip("this machine has GPUs to audit")
    assert_refused(giveway("audit", *words), said)


def test_standard_input_and_an_exporters_url(dump):
    planted = wasteful(dump)
    with Exporter() as exporter:
        exporter.values = dump.values

        report = audit(
            "-", f"--dcgm=http://{exporter.address}/metrics", input=dump.save().read_text()
        )

    assert found_in(report) == planted


def test_idleness_is_judged_on_a_trailing_window_of_real_samples(dump):
    stories = {
        "notebook": samples(6.2, lambda ago: 80 if ago > 6 else 0),
        "pausing": samples(9, lambda ago: 90 if ago > 1 else 0),
        "bursty": samples(9, lambda ago: 100 if round(ago * 60) % 50 == 49 else 0),
        "stale": samples(9, lambda ago: 0, until=0.5),
        "barely-measured": samples(1, lambda ago: 0),
        "a-blank": samples(9, lambda ago: 2147483634 if 1 < ago < 1.02 else 0),
        "light": samples(9, lambda ago: 10),
    }
    dump.node("a-1")
    history = {}
    for card, (name, story) in enumerate(stories.items()):
        dump.pod(name, 1, "a-1")
        own = {"namespace": "a", "pod": name, "cluster": ODD_CLUSTER}
        history[series(UTIL, "a-1", card, **own)] = story
        history[series(MEMORY, "a-1", card, **own)] = [
            (at, 5000 if name == "light" else 70000) for at, _ in story
        ]
    history[series(UTIL, "a-1", 0, "a/notebook", cluster="another")] = stories["light"]

    with Prometheus(dump.folder / "p", history=history, is_private=True) as prometheus:
        report = dump.audit(
            *prometheus.flags, f"--prometheus-label=cluster={ODD_CLUSTER}", "--window=1d"
        )
        untrusted = giveway("audit", dump.save(), prometheus.flags[0])
        stranger = giveway(
            "audit", dump.save(), f"--prometheus={prometheus.url}", prometheus.flags[1]
        )

    assert found_in(report) == {"a/notebook": ("idle", 1), "a/light": ("sliceable", 0.858)}
    # Steps fall on multiples of 14 minutes, so the time of day decides how much of one is lost.
    assert 6 * HOUR - 14 * 60 <= idle_time_of(report["findings"][0]) <= 6 * HOUR + 5 * 60
    assert (report["wasted_by_history"]["gpus"], report["use_unknown"]["gpus"]) == (1.858, 1)
    assert "the last 2h of 2 jobs, such as a/barely-measured" in report["doubts"][1]["text"]
    assert_refused(untrusted, "--prometheus-ca", exit_code=69)
    assert "word" not in untrusted.stderr
    assert_refused(stranger, "refuses these credentials", exit_code=69)


def test_neither_a_lull_nor_a_past_under_mig_hides_waste(dump):
    dump.node("a-1").pod("just-in-case", 2, "a-1").pod("was-cut", 1, "a-1")
    history = {
        series(UTIL, "a-1", 0, "a/just-in-case"): samples(9, lambda ago: 90 if ago > 0.2 else 0),
        series(UTIL, "a-1", 1, "a/just-in-case"): samples(9, lambda _: 0),
        series(UTIL, "a-1", 2, "a/was-cut"): samples(5, lambda _: 0),
        series(ENGINE, "a-1", 2, GPU_I_ID=1): samples(9, lambda _: 0.9, until=6),
    }

    with Prometheus(dump.folder / "p", history=history) as prometheus:
        report = dump.audit(*prometheus.flags, "--window=1d")

    assert found_in(report) == {"a/just-in-case": ("unused-cards", 1), "a/was-cut": ("idle", 1)}


@pytest.mark.slow
def test_thirty_days_of_a_thousand_gpus_stay_within_the_limits(dump):
    """A sample for each two hours, and a limit as much below the default as that is above 15 s."""
    every = 2 * HOUR
    history = {}
    for node in (f"n-{number}" for number in range(125)):
        dump.node(node).pod(f"on-{node}", 8, node, age=800)
        story = samples(
            720, lambda ago, node=node: 0 if node == "n-7" and ago < 500 else 90, every=every
        )
        history |= {series(UTIL, node, card, f"a/on-{node}"): story for card in range(8)}
    limit = f"--query.max-samples={50_000_000 * 15 // every}"
    (dump.folder / "policy").write_text("idle: {after: 48h}")

    with Prometheus(dump.folder / "p", limit, history=history) as prometheus:
        report = dump.audit(*prometheus.flags, "--window=30d", f"--policy={dump.folder / 'policy'}")
        naive = {
            "query": f"max_over_time({UTIL}[2h])",
            "start": time.time() - 30 * DAY,
            "end": time.time(),
            "step": every,
        }
        with pytest.raises(urllib.error.HTTPError, match="422"):
            prometheus.get(f"/api/v1/query_range?{urlencode(naive)}")

    assert (found_in(report), report["use_unknown"]["gpus"]) == ({"a/on-n-7": ("idle", 8)}, 0)
    assert 492 * HOUR <= idle_time_of(report["findings"][0]) <= 501 * HOUR


def test_a_query_that_is_too_heavy_is_cut_smaller_and_a_token_is_sent(dump):
    dump.node("a-1").pod("idle", 8, "a-1")
    history = {series(UTIL, "a-1", card, "a/idle"): samples(9, lambda _: 0) for card in range(8)}
    (dump.folder / "token").write_text("hush\n")
    statuses = []

    def forward(request):
        if request.headers["Authorization"] != "Bearer hush":
            return 401, b""
        try:
            answer = (
                200,
                prometheus.get(
                    request.path, request.rfile.read(int(request.headers["Content-Length"]))
                ),
            )
        except urllib.error.HTTPError as error:
            answer = error.code, error.read()
        statuses.append(answer[0])
        return answer

    with (
        Prometheus(dump.folder / "p", "--query.max-samples=200", history=history) as prometheus,
        Server(forward) as gate,
    ):
        flags = [
            f"--prometheus=http://{gate.address}",
            f"--prometheus-token-file={dump.folder / 'token'}",
        ]
        report = dump.audit(*flags, "--window=8h")

    assert (found_in(report), 422 in statuses) == ({"a/idle": ("idle", 8)}, True)
    assert idle_time_of(report["findings"][0]) == 8 * HOUR
