"""The keys for a part of a card are read as people write them, or refused with the cause."""

import pytest

from giveway._kube.translate.gpu_request import wish_of
from giveway._kube.translate.keys import unknown_key_warnings
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.share_keys import remarks_on, share_of


@pytest.mark.parametrize("key", ["gpu-fraction", "giveway.dev/gpu-fraction"])
def test_fractions(key):
    halves = ("0.5", ".5", "0.50", " 0.5 ", "0,5", "50%", "50 %", "500m", "1/2", "5e-1", "+0.5")
    assert {share_of({key: text}).size for text in halves} == {500}
    assert {share_of({key: text}).size for text in ("1/3", "0.3333", "33.33%")} == {333}
    assert [share_of({key: text}).size for text in ("0.29", "0.001", "1", "1.0")] == [
        290,
        1,
        1000,
        1000,
    ]


def test_kais_memory_is_in_mebibytes_unless_it_has_a_unit():
    texts = ("2048", "2048.0", " 2048", "2048Mi", "2048Mib", "2G", "2Gi", "2 GB")
    assert {share_of({"gpu-memory": text}).memory for text in texts} == {2048}
    assert list(remarks_on({"gpu-memory": "16"})) == [
        "gpu-memory is in MiB. If you mean GiB, write 16Gi."
    ]
    assert not list(remarks_on({"gpu-memory": "512"}))
    assert "does nothing without" in next(remarks_on({"gpu-fraction-num-devices": "2"}))


@pytest.mark.parametrize(
    ("keys", "saying"),
    [
        *(
            ({"gpu-fraction": text}, "from 0.001 to 1")
            for text in ("", "0", "-0.5", "0.0001", "nan", "1/0", "1e999")
        ),
        ({"gpu-fraction": "50"}, "more than one card. Write it like 0.5 or 50%"),
        ({"gpu-fraction": "0." + "5" * 200}, "too long"),
        ({"gpu-memory": "0"}, "gpu-memory: it must be more than 0"),
        ({"gpu-memory": "lots"}, "gpu-memory: 'lots' is not an amount of memory"),
        ({"giveway.dev/gpu-memory": "2000"}, "Write it like 512M or 16G"),
        ({"gpu-memory": "2000", "giveway.dev/gpu-memory": "4G"}, "differ. Keep one"),
        ({"gpu-fraction": "0.5", "gpu-fraction-num-devices": "0"}, "not a whole number from 1"),
        ({"gpu-fraction": "0.5", "giveway.dev/shared-gpus": "false"}, "Drop one"),
    ],
)
def test_what_cannot_be_read_is_refused(keys, saying):
    with pytest.raises(NotSchedulable, match=saying):
        wish_of(keys)


def test_no_memory_asks_for_no_part_of_a_card():
    assert share_of({"giveway.dev/gpu-memory": "0G"}) is None


def test_memory_alone_still_means_a_whole_card():
    assert (
        str(wish_of({"giveway.dev/gpu-memory": "40G"})) == "a whole card with 40 GiB of GPU memory"
    )
    assert "time-slice" in str(wish_of({"gpu-memory": "40G"}))


@pytest.mark.parametrize("name", ["gpu-fraction-num-devices", "gpu-fraction-container-name"])
def test_one_of_kais_keys_with_the_prefix_gets_its_own_name_as_a_hint(name):
    assert unknown_key_warnings({f"giveway.dev/{name}": "2"}) == [
        f"giveway.dev/{name} means nothing to Giveway. Write {name}, with no prefix."
    ]
