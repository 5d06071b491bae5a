import json

from tests.drivers.local.harness import SHORT_GRACE
from tests.support import eventually


def test_the_servers_own_ledger_is_replayed_with_its_preemption(machine):
    sweep = machine.serve(policy=SHORT_GRACE).hold("--gpus 4 --tier experiment").reaches("running")
    assert machine.submit("true", "--gpus 2 --tier critical").exit_code() == 0
    sweep.reaches("running", attempt=2)
    machine.release()
    assert sweep.exit_code() == 0

    def really():
        done = machine.attempt("simulate", "--ledger", "--nodes=1x4", "--no-sizing", "--json")
        report = json.loads(done.stdout or '{"assumptions": ["still running"]}')
        return "still running" not in str(report["assumptions"]) and report["results"][1]

    actual = eventually(really)

    assert (actual["scheduler"], actual["jobs"], actual["preemptions"]) == ("actual", 2, 1)
    assert set(actual["delay_s_by_tier"]) == {"critical", "experiment"}
