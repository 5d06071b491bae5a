"""This module reads and writes the annotation that holds a node's present or last change of layout.

It is written in one patch with the labels that mig-manager acts on, so the two always agree.
"""

from functools import lru_cache

import msgspec
from msgspec import Struct

from giveway._kube.translate.keys import PREFIX
from giveway._model.mig import parse_profile
from giveway._model.mig_changes import MigChange

MIG_CHANGE = f"{PREFIX}mig-change"


class MigRecord(Struct, frozen=True, omit_defaults=True):
    """A MigRecord is a change, with what it has asked of mig-manager and how to undo that."""

    change: MigChange
    config: str = ""
    """The configuration that the node's label was last set to."""
    is_last_try: bool = False
    config_written_at: float = 0
    config_before: str = ""
    offered_before: dict[str, int] = {}
    """How many devices of each profile the node had. A whole card has the empty one."""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


@lru_cache(maxsize=4096)
def parse_record(node: str, text: str) -> MigRecord:
    """Raise ValueError unless the text is a sound record of this node."""
    try:
        record = msgspec.json.decode(text, type=MigRecord)
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None
    change = record.change
    if change.node != node:
        raise ValueError("it is another node's")
    if not change.cards or [card.number for card in change.cards] != [*range(len(change.cards))]:
        raise ValueError("it does not list each of the node's cards")
    for card in change.cards:
        for cut in (*(card.before or ()), *(card.after or ())):
            parse_profile(cut.profile)
    return record
