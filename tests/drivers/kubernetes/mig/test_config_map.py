"""An administrator's configurations are kept, and the scheduler's old ones are dropped."""

import pytest
from ruamel.yaml import YAML

from giveway._drivers.kubernetes.mig.config_map import with_configs
from giveway._drivers.kubernetes.mig.protocol import names_of
from tests.drivers.kubernetes.mig.manager import STOCK


def configs(profile):
    layout = ((profile,), None)
    return dict.fromkeys(names_of(layout), layout)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_only_the_schedulers_unused_configurations_are_dropped(line_end):
    pasted = "  giveway-0123abcd: []\n"
    used, unused, new = map(configs, ("1g.10gb", "2g.20gb", "3g.40gb"))
    text = with_configs((STOCK + pasted).replace("\n", line_end), used | unused, ())

    text = with_configs(text, new, in_use=[max(used)])

    names = {*YAML().load(text)["mig-configs"]}
    assert names == {"all-disabled", "all-3g.40gb", "giveway-0123abcd", *used, *new}
    assert with_configs(text, new, ()) == text


@pytest.mark.parametrize("text", ["", "[]", "version: v1", "mig-configs: 3", "a: [", "a: 1\na: 2"])
def test_a_file_that_is_no_configuration_is_refused(text):
    with pytest.raises(ValueError, match=r"config\.yaml is"):
        with_configs(text, configs("1g.10gb"), ())
