"""These tests check constraints that only a newer API server accepts."""

from giveway._model.constraints import Op, Requirement, Taint, Toleration


def test_tolerations_may_compare_numbers():
    above = Toleration(Requirement("sla", Op.ABOVE, ("900",)))

    assert [above.covers(Taint("sla", value)) for value in ("950", "900", "high")] == [1, 0, 0]
