"""A platform team declares teams and reservations as objects, and a wrong one harms no other."""

import json
import subprocess

import pytest

from giveway._policy.load import load_policy
from tests.drivers.kubernetes.declared import definitions
from tests.drivers.kubernetes.harness.client import Refused, path_of
from tests.drivers.kubernetes.harness.control_plane import CHART, HOME
from tests.drivers.kubernetes.harness.kubectl import kubectl
from tests.drivers.kubernetes.test_chart import rendered
from tests.manual.pages import block
from tests.support import ROOT, eventually, giveway

TEAMS, RESERVATIONS = "giveway.dev/v1/teams", "giveway.dev/v1/reservations"
BOOKING = {"team": "a", "gpus": 6, "start": "2077-01-01 08:00 UTC", "duration": "1h"}


class Declared:
    """This is a test's handle on a Team or a Reservation."""

    def __init__(self, cluster, resource, name, **spec):
        self._api, self._plane = cluster.api, cluster.plane
        self.path = path_of(resource, name=name)
        kind = "Team" if resource == TEAMS else "Reservation"
        self._body = {"apiVersion": "giveway.dev/v1", "kind": kind, "metadata": {"name": name}}
        cluster.create(resource, self._body | {"spec": spec}, team=None)

    def change(self, **spec):
        self._api.patch(self.path, {"spec": spec})
        return self

    def apply(self, **spec):
        kubectl(self._plane, "apply", "-f-", text=json.dumps(self._body | {"spec": spec}))
        assert None not in self._api.get(self.path)["spec"].values()

    def shows(self, reason, saying=""):
        def ready():
            found = self._api.get(self.path)
            [condition] = found.get("status", {}).get("conditions", [{}])
            is_current = condition.get("observedGeneration") == found["metadata"]["generation"]
            return condition if is_current else {}

        eventually(lambda: (c := ready()).get("reason") == reason and saying in c["message"], ready)
        assert ready()["status"] == str(reason == "Accepted")
        return self


def test_the_charts_definitions_are_those_of_the_structs():
    in_chart = {path.name: path.read_text() for path in definitions.FOLDER.iterdir()}

    assert in_chart == definitions.files(), definitions.__doc__


def test_the_definitions_follow_the_values(plane):
    def kept(*words):
        return {
            each["spec"]["names"]["kind"]: "annotations" in each["metadata"]
            for each in rendered(plane, *words)
            if each["kind"] == "CustomResourceDefinition"
        }

    assert kept("--set=crds=null") == {"Team": True, "Reservation": True, "TeamQueue": False}
    assert kept("--set=crds=false") == {}


def test_the_schema_takes_the_manuals_objects_and_refuses_wrong_values(cluster):
    manifests = block("kubernetes/teams", "kind: Team\n", "yaml")

    said = kubectl(cluster.plane, "apply", "--dry-run=server", "-f-", text=manifests)

    assert said.count("created (server dry run)") == manifests.count("kind:"), said
    for resource, spec, cause in [
        (TEAMS, {"guarantee": -1}, "spec.guarantee"),
        (TEAMS, {"namespaces": "a"}, "spec.namespaces"),
        (RESERVATIONS, BOOKING | {"repeat": "monthly"}, "spec.repeat"),
        (RESERVATIONS, {"team": "a", "gpus": 1, "duration": "1h"}, "spec.start"),
    ]:
        with pytest.raises(Refused, match=cause):
            Declared(cluster, resource, "wrong", **spec)


def test_objects_join_the_policy_and_wrong_ones_take_nothing_away(cluster, tmp_path):
    cluster.add_nodes(1).set_policy({"b": {"guarantee": 2}}).serve()
    org = Declared(cluster, TEAMS, "org", limit=8)
    a = Declared(cluster, TEAMS, "a", parent="org", guarantee=6, namespaces=[cluster.namespace()])
    b = Declared(cluster, TEAMS, "b", guarantee=1, limit=None, namespaces=[cluster.namespace("b")])
    a.shows("Accepted")
    b.shows("InPolicyFile")

    # The guarantee is enforced.
    borrower = cluster.submit("borrower", 8, team="c").runs()
    owner = cluster.submit("owner", 6).runs()
    borrower.goes()

    # Mistakes are named, and the first reservation keeps its GPUs, from the file too.
    booked = Declared(cluster, RESERVATIONS, "class", **BOOKING, lead_time="1h").shows("Accepted")
    Declared(cluster, RESERVATIONS, "rival", **BOOKING).shows("Conflict", "'class'")
    blank = Declared(cluster, RESERVATIONS, "blank", **BOOKING | {"team": None})
    blank.shows("Invalid", "spec.team: this is empty")
    blank.apply(**BOOKING | {"team": None, "gpus": None})  # This would close the whole fleet.
    blank.shows("Invalid", "this is empty")
    a.change(guarantee=None, garantee=1).shows("Invalid", "Did you mean 'guarantee'?")
    booked.change(duration="0s").shows("Invalid", "stays in force")
    cluster.api.delete(org.path)
    a.shows("Invalid", "stays in force, but with no parent")
    cluster.set_policy({"b": {"guarantee": 2}}, reservations={"late": BOOKING})
    cluster.warns("the changed policy was refused")
    assert (
        "clash"
        in giveway("check", cluster.policy_file, "--kubeconfig", cluster.own_kubeconfig).stderr
    )

    # A new leader decides the same from its first step, and has nothing to write.
    versions = [cluster.api.get(each.path)["metadata"]["resourceVersion"] for each in (a, booked)]
    rival = cluster.submit("rival", 4, team="b", tier="standard")
    cluster.schedulers[-1].kill()
    cluster.api.patch(path_of("configmaps", HOME, "giveway-status"), {"data": None})
    cluster.restart()
    cluster.warns("Team 'a' is refused: spec: unknown key 'garantee'")
    assert (cluster.team("a")["guarantee"], cluster.team("b")["guarantee"]) == (6, 2)
    assert [each["name"] for each in cluster.calendar()] == ["class"]
    assert owner.is_untouched
    assert not rival.node
    assert versions == [cluster.api.get(e.path)["metadata"]["resourceVersion"] for e in (a, booked)]

    # A team moves from the file to its object.
    cluster.set_policy()
    b.shows("Accepted")
    assert cluster.api.get(b.path)["status"]["accepted"] == cluster.api.get(b.path)["spec"]
    eventually(lambda: cluster.team("b")["guarantee"] == 1)

    effective = tmp_path / "effective.yaml"
    words = [cluster.policy_file, "--effective", effective, "--kubeconfig", cluster.own_kubeconfig]
    assert "Warning: Team 'a' is refused" in giveway("check", *words).stdout
    policy = load_policy(effective)
    assert (policy.guarantee("a"), list(policy.reservations)) == ({"*": 6000}, ["class"])
    (tmp_path / "jobs.csv").write_text("id,team,gpus,submit,duration\n1,a,4,2077-01-01T07:00Z,60")
    replayed = giveway("simulate", tmp_path / "jobs.csv", "--nodes=1x8", "--policy", effective)
    assert replayed.returncode == 0, replayed.stderr
    assert "Add --kubernetes" in giveway("check", effective, "--effective", tmp_path / "x").stderr


@pytest.mark.slow
def test_shadow_mode_uses_the_objects_and_writes_nothing(own_cluster):
    cluster = own_cluster.add_nodes(1)
    cluster.plane.install_chart(shadow=True)
    team = Declared(cluster, TEAMS, "a", limit=1, namespaces=[cluster.namespace()])
    shadow = cluster.serve("--shadow")

    cluster.submit("large", 8, schedulerName="other")
    shadow.says("team a is limited to 1 GPU")
    team.change(limt=2)
    shadow.says("Team 'a' is refused")
    assert "status" not in cluster.api.get(team.path)


@pytest.mark.slow
def test_objects_that_cannot_be_read_are_not_taken_for_none(own_cluster):
    cluster = own_cluster.add_nodes(1)
    cluster.expects_refusals = True
    role = path_of("clusterroles", name="giveway")
    rules = [r for r in cluster.api.get(role)["rules"] if r["apiGroups"] != ["giveway.dev"]]
    cluster.api.patch(role, {"rules": rules})

    refused = cluster.start()
    assert refused.process.wait() != 0
    assert "teams.giveway.dev is forbidden" in refused.log
    checked = giveway("check", cluster.policy_file, "--kubeconfig", cluster.own_kubeconfig)
    assert (checked.returncode, "objects were left out" in checked.stdout) == (0, True)

    for name in definitions.files():
        kubectl(cluster.plane, "delete", "-f", definitions.FOLDER / name)
    cluster.restart()
    cluster.submit("plain").runs()


@pytest.mark.slow
def test_an_upgrade_brings_the_definitions_and_uninstalling_keeps_the_objects(
    own_cluster, tmp_path
):
    cluster, plane = own_cluster.add_nodes(1), own_cluster.plane

    def defined():
        found = cluster.api.items("customresourcedefinitions")
        return {each["spec"]["names"]["kind"] for each in found}

    def start_afresh(chart, *words):
        plane.helm("uninstall", "giveway")
        kubectl(plane, "delete", "crds", "--all")
        plane.helm("install", "giveway", chart, "--set=replicas=0", *words)
        assert defined() == set()

    start_afresh(CHART, "--set=crds=false")
    scheduler = cluster.serve(kubeconfig=plane.write_kubeconfig("a", {"token": plane.token_of()}))
    cluster.submit("plain").runs()
    assert eventually(cluster.status)["problems"] == []
    # Someone with the right applies them, and the running scheduler takes them up.
    kubectl(plane, "apply", "-f", definitions.FOLDER)
    eventually(lambda: cluster.api.get(path_of(TEAMS)))
    Declared(cluster, TEAMS, "early").shows("Accepted")
    eventually(lambda: cluster.api.items("giveway.dev/v1/teamqueues", cluster.namespace()))
    scheduler.stop()

    released = subprocess.check_output(["git", "archive", "901000f", "deploy/helm"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=released, cwd=tmp_path, check=True)
    start_afresh(tmp_path / "deploy/helm/giveway")
    plane.helm("upgrade", "giveway", CHART, "--reuse-values")
    assert defined() == {"Team", "Reservation", "TeamQueue"}

    eventually(lambda: cluster.api.get(path_of(TEAMS)))
    team = Declared(cluster, TEAMS, "a", guarantee=4)
    plane.helm("upgrade", "giveway", CHART, "--reuse-values", "--set=crds=false")
    plane.helm("upgrade", "giveway", CHART, "--reuse-values", "--set=crds=true")
    plane.helm("uninstall", "giveway")
    eventually(lambda: defined() == {"Team", "Reservation"})
    plane.install_chart()
    assert json.dumps(cluster.api.get(team.path)["spec"]) == '{"guarantee": 4}'
