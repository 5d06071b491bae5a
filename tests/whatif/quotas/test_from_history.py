"""These tests check the guarantees that are suggested from a history."""

from tests.whatif.quotas.manifests import converted


def test_guarantees_from_a_history_cover_usual_use_and_fit_the_fleet(file):
    rows = ["steady,0,1000,6", "steady,0,100,2", "half,0,500,4", "'odd: name',1000,1,8"]
    history = file("\n".join(["team,submit,duration,gpus", *rows]))

    def guarantees(nodes):
        teams = converted(history, nodes=nodes)[0]["teams"]
        return {name: team["guarantee"] for name, team in teams.items()}

    assert guarantees("2x8") == {"steady": 6, "half": 4, "'odd: name'": 0}
    assert guarantees("1x8") == {"steady": 5, "half": 3, "'odd: name'": 0}


def test_a_team_that_is_spelt_two_ways_gets_one_guarantee_as_in_a_replay(file):
    history = file("team,submit,duration,gpus\nVision,0,1000,4\nvision,0,1000,2")

    assert converted(history)[0]["teams"] == {"Vision": {"guarantee": 6}}


def test_use_is_measured_while_jobs_ran_and_not_while_they_waited(file):
    history = file("team,submit,start,duration,gpus\na,0,50000,1000,16")

    assert converted(history)[0]["teams"] == {"a": {"guarantee": 16}}
