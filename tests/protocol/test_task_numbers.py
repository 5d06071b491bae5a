from hypothesis import given
from hypothesis import strategies as st

from giveway._protocol.task_numbers import TaskNumbers


@given(st.sets(st.integers(0, 40)))
def test_numbers_come_back_from_their_text(numbers):
    assert list(TaskNumbers.parse(str(TaskNumbers.of(numbers)))) == sorted(numbers)


def test_runs_and_steps_are_written_short():
    assert str(TaskNumbers.parse("0-20000:2,20005-20007")) == "0-20000:2,20005-20007"
    assert str(TaskNumbers.parse("1-7:2,8")) == "1,3,5,7-8"
