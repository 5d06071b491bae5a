"""These tests read time limits and deadlines from each kind of history."""

import json

import pytest

from giveway._protocol.errors import UserError
from giveway.whatif._inputs import read_history
from tests.sources.test_kubernetes import pod, saved
from tests.sources.test_slurm import SLURM, T0, in_columns


def limits_in(name):
    return [record.time_limit for record in read_history(str(name)).records]


@pytest.mark.parametrize(
    "text",
    [
        "submit,duration,gpus,time_limit,deadline,escalate\n0,9,1,5400,7200,standard\n1,9,1,,,",
        "submit;duration;gpus;Time limit (h);Deadline (min);Escalate to\n"
        "0;9s;1;1,5;120;standard\n1;9s;1;N/A;-;none",
        "submit,duration,gpus,timelimit,deadline,escalate_to\n"
        "2030-03-04 09:00,9,1,1:30:00,2030-03-04T12:00+01:00,standard\n"
        "2030-03-04 09:01,9,1,UNLIMITED,,",
        "submit,duration,gpus,time_limit,deadline,escalate\n0,9,1,90m,2h,standard\n1,9,1,0,,",
    ],
)
def test_the_columns_of_a_csv(file, text):
    records = read_history(file(text)).records

    found = [(each.time_limit, each.deadline, each.escalate_to) for each in records]
    assert found == [(5400, 7200, "standard"), (None, None, None)]


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (",9000,", "column 'deadline': a deadline needs a time limit"),
        ("60,600,", "column 'deadline': it is before the job is submitted"),
        ("60,2030-03-04 09:00,", "column 'deadline': some times are dates and some are seconds"),
        ("60,,standard", "column 'escalate': a job escalates only for a deadline"),
        ("soon,,", "column 'time_limit'"),
    ],
)
def test_a_cell_that_makes_no_sense_is_named(file, cells, problem):
    name = file(f"submit,duration,gpus,time_limit,deadline,escalate\n1000,9,1,{cells}")

    with pytest.raises(UserError, match=f"line 2, {problem}"):
        read_history(name)


def test_a_row_that_really_ran_to_its_limit_is_not_cut_again(file):
    with_starts = "submit,start,duration,gpus,time_limit\n0,0,3629,1,1h\n1,1,7200,1,1h"
    with_states = "submit,state,duration,gpus,time_limit\n0,TIMEOUT,7200,1,1h\n1,,3629,1,1h"

    assert limits_in(file(with_starts)) == [3629, 3600]
    assert limits_in(file(with_states)) == [7200, 3600]


def sacct(heading, limits):
    rows = (f"{n}|TIMEOUT|{T0}|{T0}|629|{limit}|gres/gpu=1\n" for n, limit in enumerate(limits))
    return f"JobID|State|Submit|Start|ElapsedRaw|{heading}|AllocTRES\n{''.join(rows)}"


@pytest.mark.parametrize(
    "text",
    [
        sacct("Timelimit", ["1-02:00:00", "30:00", "00:10:00", "UNLIMITED", "Partition_Limit", ""]),
        sacct("TimelimitRaw", [1560, 30, 10, "UNLIMITED", "Partition_Limit", 4294967295]),
        in_columns(
            sacct(
                "Timelimit", ["1-02:00:00", "30:00", "10:00", "UNLIMITED", *["Partition_Limit"] * 2]
            ),
            10,
        ),
    ],
)
def test_sacct(file, text):
    history = read_history(file(text))

    assert [each.time_limit for each in history.records] == [93600, 1800, 629, None, None, None]
    assert not history.notes


def test_a_limit_that_a_spreadsheet_has_changed_is_noted_and_not_guessed(file):
    history = read_history(file(sacct("Timelimit", ["01:00:00", "0.0416", "1/1/1900 0:00"])))

    assert [each.time_limit for each in history.records] == [3600, None, None]
    assert "for 2 jobs, the first on line 3" in history.notes[0]


def test_saccts_json_has_the_limits_of_its_table(file):
    table, document = (read_history(str(SLURM / name)) for name in ("sacct.txt", "sacct.json"))
    infinite = json.loads((SLURM / "sacct.json").read_text())
    for job in infinite["jobs"]:
        job["time"]["limit"] = {"set": False, "infinite": True, "number": 0}

    limits = {each.id: each.time_limit for each in table.records}
    assert (limits["1"], limits["2"]) == (86400, 600)
    assert {each.id: each.time_limit for each in document.records} == limits
    assert set(limits_in(file(json.dumps(infinite)))) == {None}


def test_saved_pods(file):
    pods = [pod(f"p{number}", 1, number, 100, 1000) for number in range(4)]
    for each, limit in zip(pods, ["2h", "10m", "soon"], strict=False):
        each["metadata"]["annotations"] = {"giveway.dev/time-limit": limit}

    assert limits_in(file(json.dumps(saved(*pods)))) == [7200, 900, None, None]
