"""This module writes a policy file and the declarations that are in force as one policy file."""

import io

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from giveway._policy.declared.combining import Combined
from giveway._policy.document import YamlInteger, YamlMapping, normalise_key
from giveway._policy.load import parse_document


def effective_text(combined: Combined) -> str:
    """Return YAML that reads as `combined.policy`. The file's comments are not kept."""
    document = dict(parse_document(combined.file_text, "policy").raw or {})
    for section, verdicts in (("teams", combined.teams), ("reservations", combined.reservations)):
        specs = {
            name: each.in_force for name, each in verdicts.items() if each.in_force is not None
        }
        if specs:
            key = next((key for key in document if normalise_key(key) == section), section)
            document[key] = {**(document.get(key) or {}), **specs}
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    # The order of tiers matters, and that of teams.
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


class _Representer(SafeRepresenter):
    """This writes the loader's own types as they were written."""

    def integer(self, integer: YamlInteger) -> object:
        return self.represent_scalar("tag:yaml.org,2002:int", integer.written)


_Representer.add_representer(YamlMapping, _Representer.represent_dict)
_Representer.add_representer(YamlInteger, _Representer.integer)
