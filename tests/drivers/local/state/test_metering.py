"""What runs on a machine is in its reports."""

import json


def test_a_report_by_job_is_the_same_with_and_without_a_server(machine):
    machine.serve()
    for options in (["--array=1-3", "--name=sweep"], []):
        machine.giveway("run", *options, "true")

    def lines():
        done = machine.giveway("report", "--since=1h", "--by=job,tier", "--json")
        return sorted(json.loads(done.stdout)["lines"], key=lambda line: line["job"])

    from_the_server = lines()
    machine.giveway("stop")

    assert [
        (each["job"], each["name"], each["tier"], each["runs"]) for each in from_the_server
    ] == [
        ("1", "sweep", "standard", 3),
        ("2", None, "standard", 1),
    ]
    assert all(each["held_hours"] for each in from_the_server)
    assert lines() == from_the_server
