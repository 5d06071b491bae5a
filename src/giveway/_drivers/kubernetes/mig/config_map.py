"""This module enters layouts in the ConfigMap that mig-manager reads, and keeps the rest of it."""

import io
import re
from collections.abc import Collection, Mapping

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from giveway._kube.client.api import Api
from giveway._model.mig_config import CONFIG_PREFIX, Profiles, config_entries

_KEY = "config.yaml"
_OURS = re.compile(rf"{CONFIG_PREFIX}[0-9a-f]{{8}}-b")
"""Only the scheduler writes a second name. A first one alone was pasted from `mig-plan`."""


async def write_configs(
    api: Api, config_map: str, configs: Mapping[str, Profiles], in_use: Collection[str]
) -> None:
    """Add these, and drop those of the scheduler's that are not in use.

    Raise ValueError, with a clause that says why, if the ConfigMap cannot take them.
    """
    namespace, _, name = config_map.partition("/")
    path = f"/api/v1/namespaces/{namespace}/configmaps/{name}"
    found = await api.find(path)
    if found is None:
        raise ValueError(f"there is no ConfigMap {config_map}")
    text = found.get("data", {}).get(_KEY, "")
    try:
        edited = with_configs(text, configs, in_use)
    except ValueError as error:
        raise ValueError(f"in ConfigMap {config_map}, {error}") from None
    if edited != text:
        metadata = {"resourceVersion": found["metadata"]["resourceVersion"]}
        await api.patch(path, {"metadata": metadata, "data": {_KEY: edited}})


def with_configs(text: str, configs: Mapping[str, Profiles], in_use: Collection[str]) -> str:
    yaml = YAML()
    yaml.preserve_quotes = True
    try:
        document = yaml.load(text)
    except (YAMLError, RecursionError) as error:
        raise ValueError(f"{_KEY} is not YAML: {' '.join(str(error).split())[:200]}") from None
    stated = document.get("mig-configs") if isinstance(document, dict) else None
    if not isinstance(stated, dict):
        raise ValueError(f"{_KEY} is missing, or has no mig-configs")
    wanted = {name: config_entries(profiles) for name, profiles in configs.items()}
    if all(stated.get(name) == entries for name, entries in wanted.items()):
        return text
    for second in [name for name in stated if _OURS.fullmatch(str(name))]:
        names = {second, second.removesuffix("-b")}
        if names.isdisjoint(in_use):
            for name in names & stated.keys():
                del stated[name]
    stated.update(wanted)
    edited = io.StringIO()
    yaml.dump(document, edited)
    return edited.getvalue()
