"""An export accounts for every key of a policy, and lets no name be misread."""

import copy
import json
import subprocess
from datetime import datetime
from fnmatch import fnmatchcase

import pytest
from ruamel.yaml import YAML

from giveway._policy.json_schema import policy_json_schema
from giveway._policy.load import parse_policy
from giveway._protocol.errors import UserError
from giveway.whatif._export.differences import EXPORTED, LOST, SERVED, Kind
from giveway.whatif._export.export import export_policy
from giveway.whatif._export.script import script_of
from tests.support import assert_refused, giveway
from tests.whatif.export.policies import EVERY_KEY, EXACT, EXAMPLE, WITHOUT_PREEMPTION

NOW = datetime.fromisoformat("2092-01-01T12:00:00Z").timestamp()


def exported(text, gpus_per_node=None):
    return export_policy(parse_policy(text), NOW, gpus_per_node)


def listed(export, kind):
    return {key for each in export.differences if each.kind is kind for key in each.keys}


def keys_of_schema():
    for name, section in policy_json_schema()["properties"].items():
        by_name = section.get("anyOf", [section])[0].get("additionalProperties")
        if isinstance(by_name, dict) and "properties" in by_name:
            yield from (f"{name}.*.{key}" for key in by_name["properties"])
        elif "properties" in section:
            yield from (f"{name}.{key}" for key in section["properties"])
        else:
            yield name


def test_every_key_is_exported_or_listed_or_kept_by_serve():
    with_no_setting = [key for table in (LOST, SERVED) for keys in table.values() for key in keys]

    assert sorted(keys_of_schema()) == sorted(EXPORTED + with_no_setting)


@pytest.mark.parametrize(("table", "kind"), [(LOST, Kind.LOST), (SERVED, Kind.SERVED)])
def test_a_key_with_no_setting_is_listed_when_it_is_stated(table, kind):
    keys = listed(exported(EVERY_KEY), kind)

    patterns = [pattern for patterns in table.values() for pattern in patterns]
    assert [p for p in patterns if not any(fnmatchcase(key, p) for key in keys)] == []


@pytest.mark.parametrize(
    ("preemption", "is_warned"), [("{}", True), ("{grace: 0}", False), ("{enabled: false}", False)]
)
def test_a_grace_comes_with_a_warning_that_slurm_may_not_requeue(preemption, is_warned):
    cautions = " ".join(exported(f"preemption: {preemption}").cautions)

    assert ("NOT requeued" in cautions) == ("#SBATCH --signal=URG@0" in cautions) == is_warned


def test_every_key_that_is_said_to_be_exported_changes_a_setting():
    def settings(document):
        return exported(json.dumps(document, default=str))._replace(differences=[], cautions=[])

    def sections(document, path):
        first, *rest = path
        for part in document.values() if first == "*" else [document.get(first, {})]:
            yield from sections(part, rest) if rest else [part]

    # Where leaving a key out would make no valid policy, it gets another value.
    others = {
        "default_tier": "scavenger",
        "start": "2092-02-02T00:00:00Z",
        "duration": "3h",
        "repeat": "daily",
        "time_zone": "Asia/Tokyo",
        "team": "bank",
        "gpus": 3,
        "enabled": False,
        "min_runtime": "7m",
    }
    special = {
        "tiers.*.protected": "tiers: {standard: {protected: true}}",
        "preemption.min_runtime": EXACT,
        "team_defaults.protected": "team_defaults: {protected: 5}",
    }
    documents = {t: YAML(typ="safe", pure=True).load(t) for t in (EVERY_KEY, *special.values())}
    before = {text: settings(document) for text, document in documents.items()}
    has_no_effect = []
    for pattern in EXPORTED:
        *path, key = pattern.split(".")
        text = special.get(pattern, EVERY_KEY)
        document = copy.deepcopy(documents[text])
        for section in sections(document, path) if path else [document]:
            if key not in others:
                section.pop(key, None)
            elif key in section or key == "enabled":
                section[key] = others[key]
        if settings(document) == before[text]:
            has_no_effect.append(pattern)

    assert has_no_effect == []


def test_the_example_becomes_three_qos_and_three_accounts():
    export = exported(EXAMPLE)

    qos = {each.name: each.settings for each in export.qos}
    assert [(name, each["Priority"], each["Preempt"]) for name, each in qos.items()] == [
        ("experiment", "1000", ""),
        ("standard", "2000", "experiment"),
        ("critical", "3000", "standard,experiment"),
    ]
    assert qos["critical"]["MaxTRESPerAccount"] == "gres/gpu=32"
    assert qos["experiment"]["GraceTime"] == "120"
    assert [(a.name, a.limits, a.denied_qos, a.default_qos) for a in export.accounts] == [
        ("fraud", "", [], "standard"),
        ("search", "", ["critical"], "standard"),
        ("research", "gres/gpu=56", ["critical"], "standard"),
    ]
    assert {"teams.search.guarantee", "preemption.min_runtime"} < listed(export, Kind.LOST)
    assert listed(export, Kind.APPROXIMATE) == {"teams.fraud.protected"}


def test_only_giveways_own_rules_are_listed_for_a_policy_that_slurm_can_hold():
    rules = {"preemption.max_overtake", "fair_share.over_time"}
    keys = ("max_grace", "patience", "head_start", "consolidate")
    of_preemption = {f"preemption.{key}" for key in keys}

    assert listed(exported(EXACT), Kind.LOST) == rules | of_preemption
    assert listed(exported(EXACT), Kind.APPROXIMATE) == set()
    assert listed(exported(WITHOUT_PREEMPTION), Kind.LOST) == rules
    assert "PreemptType" not in exported(WITHOUT_PREEMPTION).slurm_conf


def test_amounts_become_whole_and_that_is_listed():
    export = exported(
        "tiers: {standard: {max_time_limit: 61s}}\n"
        "teams: {a: {weight: 0.25, limit: {NVIDIA L4: 1.9}}, b: {cpu_limit: 2.5}}"
    )

    assert [(a.share, a.limits) for a in export.accounts] == [
        (25, "gres/gpu:nvidia_l4=1"),
        (100, "cpu=2"),
    ]
    assert export.qos[1].settings["MaxWall"] == "00:02:00"
    assert export.slurm_conf["AccountingStorageTRES"] == "gres/gpu,gres/gpu:nvidia_l4"
    assert listed(export, Kind.APPROXIMATE) == {
        "tiers.standard.max_time_limit",
        *("teams.a.weight", "teams.a.limit", "teams.b.weight", "teams.b.cpu_limit"),
    }


def test_a_repeat_that_ends_is_a_reservation_for_each_period_at_its_own_zones_time():
    made = {each.name: each.settings for each in exported(EVERY_KEY, 2).reservations}

    assert list(made) == ["class-20920325", "class-20920401", "demo", "patching"]
    assert made["class-20920325"]["StartTime"] == "2092-03-25T13:00:00"
    assert made["class-20920401"]["StartTime"] == "2092-04-01T12:00:00"
    assert (made["class-20920401"]["Nodes"], made["demo"]["NodeCnt"]) == ("n1", "1")
    assert made["patching"]["Flags"] == "MAINT,IGNORE_JOBS,WEEKDAY"


@pytest.mark.parametrize(
    ("entry", "times"),
    [
        ("start: 2092-01-01T11:00:00Z", [("now", "2092-01-01T13:00:00")]),
        ("start: 2091-12-04T11:00:00Z, repeat: weekly", [("2092-01-08T11:00:00", None)]),
        ("start: 2091-12-31T11:00:00Z", []),
        ("start: 3600", []),
    ],
)
def test_no_reservation_starts_in_the_past(entry, times):
    export = exported(f"reservations: {{r: {{{entry}, duration: 2h}}}}")

    made = [each.settings for each in export.reservations]
    assert [(each["StartTime"], each.get("EndTime")) for each in made] == times
    assert "reservations.r.start" in listed(export, Kind.APPROXIMATE if times else Kind.LOST)


WHEN = "start: 2092-02-01T00:00:00Z, duration: 1h"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("teams: {'a,b': {}}", "team 'a,b' has a ','"),
        ('teams: {"o\'neil": {}}', 'has a "\'"'),
        ("teams: {'$(id)': {}}", r"has a '\$'"),
        ("teams: {'a:b': {}}", "has a ':'"),
        ("teams: {'a b': {}}", "has a ' '"),
        ("teams: {é: {}}", "has a 'é'"),
        ("teams: {Ads: {}, ads: {}}", "teams 'Ads' and 'ads' would be one"),
        ("teams: {Root: {}}", "top account"),
        (f"teams: {{{'a' * 43}: {{}}}}", "42 characters"),
        ("tiers: {critical: {teams: [root]}}", "top account"),
        ("tiers: {Normal: {}}\ndefault_tier: Normal", "built-in QOS"),
        ("tiers: {-low: {}, standard: {}}", "tier '-low' has a '-'"),
        ("tiers: {'7': {}, standard: {}}", "for a QOS's id"),
        ("teams: {a: {users: ['ann,root']}}", "user 'ann,root'"),
        ("teams: {a: {users: [Ann]}}\nusers: {ann: {limit: 1}}", "users 'ann' and 'Ann'"),
        ("teams: {a: {groups: [--service=x]}}", "group '--service=x'"),
        ("teams: {a: {limit: {'x=1,cpu': 1}}}", "GPU model"),
        (f"reservations: {{a=b: {{{WHEN}}}}}", "reservation 'a=b'"),
        (f"reservations: {{r: {{nodes: [all], {WHEN}}}}}", "for every node"),
        (f"reservations: {{r: {{nodes: ['n[1-9]'], {WHEN}}}}}", r"has a '\['"),
        (
            f"reservations:\n r: {{{WHEN}, repeat: daily, until: 2092-02-02}}\n"
            f" r-20920201: {{{WHEN}}}",
            "one period of another",
        ),
    ],
)
def test_a_name_that_slurm_would_misread_is_refused(text, said):
    with pytest.raises(UserError, match=said):
        exported(text)


def test_the_name_of_the_file_stays_a_comment():
    script = script_of(exported(EXAMPLE), "p.yaml\necho oops")

    header = script.partition("\n\n")[0]
    assert "echo" in header
    assert all(line.startswith("#") for line in header.splitlines())


def test_the_command_prints_a_script_or_json_and_needs_no_slurm(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text(EVERY_KEY)

    done = giveway("export", "slurm", policy)
    as_json = json.loads(giveway("export", "slurm", policy, "--json").stdout)

    assert as_json["script"] == done.stdout
    assert as_json["slurm_conf"]["PreemptType"] == "preempt/qos"
    assert all(key in done.stdout for each in as_json["differences"] for key in each["keys"])
    assert "listed at the top" in done.stderr
    ran = subprocess.run(
        ["/bin/sh"], input=done.stdout, env={"PATH": str(tmp_path)}, text=True, capture_output=True
    )
    assert ran.returncode == 1
    assert ran.stderr == "Stopped: sacctmgr is not on PATH. Nothing was changed.\n"

    policy.write_text("teams: {root: {}}")
    assert_refused(giveway("export", "slurm", policy), "policy.yaml: the team 'root'")
