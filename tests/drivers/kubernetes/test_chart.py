"""The Helm chart installs, and grants only the rights that its values need."""

import pytest
from ruamel.yaml import YAML

import giveway
from giveway._policy.advice import policy_warnings
from giveway._policy.load import parse_policy
from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.control_plane import CHART, HOME
from tests.support import eventually


def rendered(plane, *words):
    return list(filter(None, YAML(typ="safe").load_all(plane.helm("template", CHART, *words))))


def rights(objects):
    bound = (
        each
        for each in objects
        if each["kind"].endswith("Role") and each["metadata"]["name"] == "giveway"
    )
    return {
        (resource, verb)
        for role in bound
        for rule in role["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def test_chart_is_sound_and_ships_a_closed_cap(plane):
    plane.helm("lint", "--strict", CHART)
    objects = rendered(plane)

    [policy] = (each for each in objects if each["metadata"]["name"] == "giveway-policy")
    assert policy_warnings(parse_policy(policy["data"]["policy.yaml"])) == []
    assert f'appVersion: "{giveway.__version__}"' in (CHART / "Chart.yaml").read_text()


def test_rights_follow_the_values(plane):
    usual, shadow = rights(rendered(plane)), rights(rendered(plane, "--set=shadow=true"))

    assert {verb for _, verb in shadow} == {"list", "watch"}
    assert {resource for resource, verb in usual if verb == "create"} == {
        "pods/binding",
        "pods/eviction",
        "events",
        "tokenreviews",
        "teamqueues",
        "resourceclaims",
    }
    assert {right for right in usual if right[1] in ("delete", "update", "*")} == {
        ("teamqueues", "delete"),
        ("resourceclaims", "delete"),
        ("resourceclaims", "update"),
        ("resourceclaims/status", "update"),
        ("resourceclaims/binding", "update"),
    }


def test_the_account_passes_the_check_on_allocations_that_comes_with_1_36(plane):
    """That version asks the authorizer this for no namespace and no name. An older one can too."""
    account = plane.client(plane.token_of())

    def may(verb):
        right = {"group": "resource.k8s.io", "resource": "resourceclaims", "subresource": "binding"}
        review = {"spec": {"resourceAttributes": right | {"verb": verb}}}
        path = path_of("authorization.k8s.io/v1/selfsubjectaccessreviews")
        return account.call("POST", path, review)["status"]["allowed"]

    assert [may(verb) for verb in ("patch", "update", "delete")] == [True, True, False]


def test_the_rights_to_change_mig_layouts_come_only_with_the_config_map(plane):
    off = rendered(plane, "--set=markNodes=false")
    on = rendered(plane, "--set=markNodes=false,migConfigMap=gpu-operator/layouts")

    assert rights(on) - rights(off) == {("nodes", "get"), ("nodes", "patch")}
    assert "giveway-mig" not in str(off)
    role, _ = (each for each in on if each["metadata"]["name"] == "giveway-mig")
    assert role["metadata"]["namespace"] == "gpu-operator"
    assert [rule["resourceNames"] for rule in role["rules"]] == [["layouts"]]
    assert "--mig-config=gpu-operator/layouts" in str(on)


def test_classes_and_the_right_to_delete_follow_the_policy(plane, tmp_path):
    def with_policy(overrides, *words):
        gold = f"gold: {{protected: true, overrides_budgets: {overrides}}}"
        (tmp_path / "policy").write_text(f"tiers:\n  {gold}\n  lead:\ndefault_tier: lead")
        return rendered(plane, f"--set-file=policy={tmp_path / 'policy'}", *words)

    assert ("pods", "delete") in rights(with_policy("true"))
    assert ("pods", "delete") not in rights(with_policy("false"))
    by_name = {each["metadata"]["name"]: each for each in with_policy("no", "--set=shadow=true")}
    assert [by_name[f"giveway-{tier}"]["value"] for tier in ("gold", "lead")] == [10**9, 1000]
    assert "giveway-seal" in by_name


@pytest.mark.parametrize(
    "tiers",
    [
        "tiers: # any: one\n  critical:\n  urgent: {}\n  standard:\n  experiment:\n  any: {}",
        '{"Tiers": {"critical": {}, "urgent": {}, "standard": {}, "experiment": {}, "any": {}}}',
    ],
    ids=["yaml", "json"],
)
def test_no_class_is_above_that_of_a_higher_tier(plane, tmp_path, tiers):
    (tmp_path / "policy").write_text(tiers)

    objects = rendered(plane, f"--set-file=policy={tmp_path / 'policy'}")

    values = {each["metadata"]["name"]: each.get("value") for each in objects}
    assert [values[f"giveway-{tier}"] for tier in ("urgent", "experiment", "any")] == [1000, 0, 0]


def test_a_tier_has_a_class_if_its_name_allows_one(plane, tmp_path):
    (tmp_path / "policy").write_text("tiers: {high.prio: {}, Low_Prio: {}, standard: {}}")

    objects = rendered(plane, f"--set-file=policy={tmp_path / 'policy'}")

    classes = {each["metadata"]["name"] for each in objects if each["kind"] == "PriorityClass"}
    assert classes == {f"giveway-{t}" for t in ("high.prio", "critical", "standard", "experiment")}


@pytest.mark.parametrize("value", ["optInNamespaces", "requireInNamespaces"])
def test_namespaces_must_be_a_list(plane, value):
    with pytest.raises(AssertionError, match=f"{value} must be a list"):
        rendered(plane, f"--set={value}=research")


def test_opting_in_is_refused_where_it_cannot_work(plane):
    has_it = "--api-versions=admissionregistration.k8s.io/v1/MutatingAdmissionPolicy"

    with pytest.raises(AssertionError, match="needs MutatingAdmissionPolicy"):
        plane.install_chart(optInNamespaces=["a"])
    with pytest.raises(AssertionError, match="own namespace"):
        rendered(plane, has_it, f"--set=optInNamespaces={{{HOME}}}")
    objects = rendered(plane, has_it, "--set=optInNamespaces={a}")

    versions = {each["apiVersion"] for each in objects if each["kind"].startswith("Mutating")}
    assert versions == {"admissionregistration.k8s.io/v1"}


def test_secrets_reach_the_scheduler_by_its_environment_and_files(plane):
    values = "--set=secret=own,prometheus.url=https://p,prometheus.caKey=ca,prometheus.labels.a=b"

    [deployment] = (each for each in rendered(plane, values) if each["kind"] == "Deployment")

    [main] = deployment["spec"]["template"]["spec"]["containers"]
    assert main["args"][-3:] == [
        "--prometheus=https://p",
        "--prometheus-label=a=b",
        "--prometheus-ca=/etc/giveway-secret/ca",
    ]
    names = [each["name"].removeprefix("GIVEWAY_") for each in main["env"]]
    assert names == ["HOME", "DATABASE", "WEBHOOK", "PROMETHEUS"]
    for values in ("replicas=2,secret=s,ledgerClaim=mine", "replicas=2"):
        with pytest.raises(AssertionError, match="cannot share an SQLite ledger"):
            rendered(plane, f"--set={values}")


def test_two_replicas_pass_the_restricted_profile_and_an_upgrade_keeps_the_key(own_cluster):
    cluster = own_cluster
    api = own_cluster.api
    cluster.serve().stop()
    key = api.get(path_of("secrets", HOME, "giveway-seal"))["data"]
    restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
    api.patch(path_of("namespaces", name=HOME), {"metadata": {"labels": restricted}})

    cluster.plane.install_chart(replicas=2, secret="mine", checkPolicy=False)

    pods = eventually(lambda: len(found := api.items("pods", HOME)) == 2 and found)
    assert api.get(path_of("secrets", HOME, "giveway-seal"))["data"] == key
    [container] = pods[0]["spec"]["containers"]
    assert not container["env"][1]["valueFrom"]["secretKeyRef"]["optional"]
    words = [
        word
        for word in container["args"][2:]
        if not word.startswith(("--policy", "--health", "--reports", "--dashboard", "--metrics"))
    ]
    assert container["args"][:2] == ["serve", "--kubernetes"]
    cluster.serve(*words)
