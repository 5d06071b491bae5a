import contextlib
import json

from giveway._store.ledger.connection import Ledger
from giveway.whatif._ledger import read_ledger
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


def test_each_task_of_a_sweep_keeps_its_own_attempts_in_a_history(machine):
    sweep = machine.serve().submit("[ $GIVEWAY_TASK$GIVEWAY_ATTEMPT != 31 ]", "--array 1-3%1")
    machine.giveway("rerun", "--failed", sweep.reaches("failed").id)
    sweep.reaches("done")
    machine.giveway("stop")

    with contextlib.closing(Ledger(str(machine.home.ledger))) as ledger:
        history = read_ledger(ledger, 0)

    assert [record.id for record in history.records if record.spans] == ["1.3"]
