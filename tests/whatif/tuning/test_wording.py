"""These tests put invented results into words."""

import pytest

from giveway.whatif._tuning.wording import describe_verdict


@pytest.mark.parametrize(
    ("gain", "delay", "fault"),
    [("none", 600, "the gain did not hold"), ("clear", 60, "something else got worse")],
)
def test_a_choice_that_failed_its_check_is_refused_for_the_true_reason(gain, delay, fault):
    check = {
        "before": {"mean_delay_s": 600, "redone_work_pct": 1},
        "after": {"mean_delay_s": delay, "redone_work_pct": 3},
        "gain": gain,
        "worse": ["redone_work_pct"],
    }

    said = describe_verdict(
        {"verdict": "did-not-hold", "ended_by": "finished", "changes": [{}], "check": check}
    )

    assert f"but {fault}, so keep your own." in said
    assert said.endswith("Worse than allowed: work redone, from 1.00% to 3.00%.")
