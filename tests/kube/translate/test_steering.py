"""The keys that steer a workload are read as people write them, or refused by name."""

import pytest

from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.steering import steering_of


def read(**keys):
    return steering_of({f"giveway.dev/{key.replace('_', '-')}": text for key, text in keys.items()})


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("a,b", ["a", "b"]),
        (" a, b ,a ", ["a", "b"]),
        ("a\r\nb\n", ["a", "b"]),
        ("s.1,4-9,b", ["s.1,4-9", "b"]),
        ("s.1 4", ["s.1", "4"]),
        ("7,8", ["7", "8"]),
        ("", []),
    ],
)
def test_lists_of_jobs(text, ids):
    assert list(map(str, read(after=text).after)) == ids


@pytest.mark.parametrize(
    ("keys", "saying"),
    [
        ({"after": "[a, b]"}, "after: .* not the name"),
        ({"after": "s.9-1"}, "after: .* is empty"),
        ({"after_any": " ".join(f"j{n}" for n in range(1001))}, "1,000 jobs at most"),
        ({"begin": "22:00"}, "begin: "),
        ({"sweep": "s"}, "needs both"),
        ({"sweep": "s", "task": "-1"}, "task: .* not a task's number"),
        ({"sweep": "s", "task": "1", "at_once": "0"}, "at-once: .* above 0"),
        ({"at_limit": "stop"}, "neither end nor requeue"),
    ],
)
def test_bad_values(keys, saying):
    with pytest.raises(NotSchedulable, match=saying):
        read(**keys)
