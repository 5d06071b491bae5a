"""/metrics, the alert rules and the Grafana dashboard's queries, in a real Prometheus."""

import json
import re
import subprocess
import urllib.request

from ruamel.yaml import YAML

from giveway._protocol.client import ask
from tests.prometheus import Prometheus, program
from tests.support import ROOT, eventually, free_port
from tests.web.busy_calendar import serve_a_busy_calendar

SHIPPED = ROOT / "deploy/monitoring"
FIRING = 'count(ALERTS{alertname="%s",alertstate="firing"}) or vector(0)'


def test_every_shipped_query_is_of_a_metric_that_is_served(machine):
    address = f"127.0.0.1:{free_port()}"
    teams = "teams: {'a\"}{b': {guarantee: 2, budget: {gpu_hours: 9}}}\nprices: {default: 3}"
    machine.serve(gpus=4, policy=teams, flags=[f"--metrics={address}"])
    machine.hold("--gpus 3 --team 'a\"}{b'")
    for number in range(210):
        request = {"command": ["true"], "folder": "/", "environment": {}, "gpus": 4}
        ask(machine.home, "submit", token=str(number), team=f"team{number}", **request)
    rules = YAML(typ="safe").load(SHIPPED / "alerts.yaml")["groups"][0]["rules"]
    panels = json.loads((SHIPPED / "grafana.json").read_text())["panels"]
    queries = [each["expr"] for each in (*rules, *(t for p in panels for t in p["targets"]))]

    with Prometheus(machine.folder / "prometheus", scrapes=[address]) as prometheus:
        [held] = eventually(lambda: prometheus.query("giveway_held_gpus"))
        for query in queries:
            prometheus.query(query)
            assert all(map(prometheus.query, re.findall(r"giveway_\w+", query))), query
        sums = ("sum(giveway_waiting_jobs)", "count(giveway_waiting_jobs)", "giveway_hourly_cost")
        figures = [prometheus.query(each)[0]["value"][1] for each in sums]

    assert (held["metric"]["team"], held["value"][1]) == ('a"}{b', "3")
    assert figures == ["210", "200", "9"]


def test_the_calendar_and_deadlines_are_counted(machine):
    address = f"127.0.0.1:{free_port()}"
    serve_a_busy_calendar(machine, [f"--metrics={address}"])

    with urllib.request.urlopen(f"http://{address}/metrics") as answer:
        lines = answer.read().decode().splitlines()

    assert {
        'giveway_reserved_gpus{team="<i>lab"} 1.0',
        'giveway_reserved_unused_gpus{team="<i>lab"} 1.0',
        "giveway_maintenance_gpus 1.0",
        'giveway_jobs_in_the_way{kind="maintenance"} 1.0',
        'giveway_jobs_in_the_way{kind="reservation"} 0.0',
        'giveway_deadline_jobs{state="at-risk",team="a"} 1.0',
        'giveway_deadline_jobs{state="missed",team="a"} 1.0',
        'giveway_deadline_jobs{state="on-track",team="a"} 1.0',
    } <= set(lines)


def rule_test(alert, series, *, fires):
    """Return a test for promtool, of an alert that is quiet at first, and may fire in the end."""
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": FIRING % alert,
                "eval_time": at,
                "exp_samples": [{"labels": "{}", "value": firing}],
            }
            for at, firing in (("90m", 0), ("190m", int(fires)))
        ],
    }


def test_each_alert_fires_for_its_cause_and_not_before(tmp_path):
    stories = {
        "GivewayHasNoLeader": {"giveway_leader": "1x100 0x100"},
        "GivewayCriticalJobWaits": {'giveway_longest_wait_seconds{tier="critical"}': "0+9x200"},
        "GivewayPartIsFailing": {"giveway_failing": "0x100 1x100"},
        "GivewayPolicyIsRefused": {"giveway_policy_refused": "0x100 1x100"},
        "GivewayGpuHasFailed": {"giveway_failed_gpus": "0x100 1x100"},
        "GivewayDeviceIsAllocatedTwice": {"giveway_devices_allocated_twice": "0x100 1x100"},
        "GivewayMigLayoutIsBroken": {'giveway_mig_changing_nodes{step="broken"}': "0x100 1x100"},
        "GivewayGpusIdleWhileJobsWait": {
            "giveway_idle_gpus": "4x200",
            "giveway_waiting_gpus": "0x100 8x100",
        },
        "GivewayReclaimsMany": {
            'giveway_decisions_total{action="notice",reason="reclaimed"}': "0x100 0+1x100"
        },
        "GivewayBudgetNearlySpent": {"giveway_budget_used_ratio": "0+0.005x200"},
        "GivewayJobIsInTheWay": {"giveway_jobs_in_the_way": "0x100 1x100"},
    }
    beside_a_shadow = {
        'giveway_shadow{instance="s"}': "1x200",
        'giveway_leader{instance="s"}': "0x200",
    }
    tests = [
        rule_test(alert, story | others, fires=True)
        for alert, story in stories.items()
        for others in ({}, beside_a_shadow)
    ]
    only_a_shadow = {"giveway_shadow": "1x200", "giveway_leader": "0x200"}
    not_of_shadows = (
        "HasNoLeader CriticalJobWaits GpusIdleWhileJobsWait BudgetNearlySpent JobIsInTheWay"
    )
    for alert in (f"Giveway{name}" for name in not_of_shadows.split()):
        tests.append(rule_test(alert, stories[alert] | only_a_shadow, fires=False))
    suite = {"rule_files": [str(SHIPPED / "alerts.yaml")], "tests": tests}
    (tmp_path / "suite.yml").write_text(json.dumps(suite))

    done = subprocess.run([program("promtool"), "test", "rules", tmp_path / "suite.yml"])

    assert done.returncode == 0
    assert re.findall(r"alert: (\w+)", (SHIPPED / "alerts.yaml").read_text()) == list(stories)
