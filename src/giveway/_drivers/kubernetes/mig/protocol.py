"""This module says what to ask of NVIDIA's mig-manager, and reads its answers. It does no I/O.

mig-manager acts when a node's label changes, and reads the layout from a mounted ConfigMap, which
lags. It fails on a name that it cannot find yet, and does not try again. So each layout is stored
under two names, and the second is asked for once the lag must be over. Its label of state keeps the
old value until it has begun, so that is removed in the patch that asks. And its `success` comes
before the device plugin offers the new devices, so those are waited for too.
"""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from giveway._kube.stored.mig_record import MigRecord
from giveway._model.mig_changes import MigChange, MigStep
from giveway._model.mig_config import CONFIG_PREFIX, Profiles, config_name, profiles_of
from giveway._model.resources import DeviceState, Node

CONFIG_LABEL = "nvidia.com/mig.config"
STATE_LABEL = "nvidia.com/mig.config.state"
DEPLOY_LABEL = "nvidia.com/gpu.deploy.mig-manager"
SUCCESS = "success"
FAILED = "failed"
_SECOND_NAME = "-b"


def before(change: MigChange) -> Profiles:
    return profiles_of(card.before for card in change.cards)


def after(change: MigChange) -> Profiles:
    return profiles_of(card.after for card in change.cards)


def names_of(profiles: Profiles) -> tuple[str, str]:
    name = config_name(profiles)
    return name, name + _SECOND_NAME


def configs_for(change: MigChange) -> dict[str, Profiles]:
    """Return what the ConfigMap must have, for the change and for going back."""
    layouts = (each for each in (after(change), before(change)) if () not in each)
    return {name: profiles for profiles in layouts for name in names_of(profiles)}


def known_layout(record: MigRecord | None, labels: Mapping[str, str]) -> Profiles | None:
    """Return each card's profiles, if the node has a configuration of Giveway's."""
    if record and labels.get(STATE_LABEL) == SUCCESS:
        for profiles in (after(record.change), before(record.change)):
            if labels.get(CONFIG_LABEL) in names_of(profiles):
                return profiles
    return None


def why_unchangeable(node: Node, labels: Mapping[str, str]) -> str | None:
    """Return a clause on why no change should be begun on a node, whatever the layout."""
    if labels.get(DEPLOY_LABEL) != "true":
        return f"no mig-manager runs there: the node lacks the label {DEPLOY_LABEL}=true"
    if (state := labels.get(STATE_LABEL, SUCCESS)) not in (SUCCESS, FAILED):
        return f"mig-manager is at work there already: its state is {state}"
    if any(device.slice.replicas > 1 for device in node.devices):
        return "its GPUs are time-sliced"
    if any(device.state is not DeviceState.OPEN for device in node.devices):
        return "it has GPUs that its device plugin does not offer"
    is_sliced = any(device.slice.profile for device in node.devices)
    if is_sliced and not (labels.get(CONFIG_LABEL) and labels.get(STATE_LABEL) == SUCCESS):
        return "no configuration of mig-manager's describes its slices, so there is no way back"
    return None


def offered_by(node: Node) -> dict[str, int]:
    return Counter(each.slice.profile for each in node.devices if each.state is DeviceState.OPEN)


def _to_be_offered(record: MigRecord) -> dict[str, int]:
    if record.change.step is not MigStep.CUTTING:
        return record.offered_before
    return Counter(name for card in after(record.change) for name in card or [""])


def begin_cutting(record: MigRecord, change: MigChange, node: Node) -> MigRecord:
    """Return the record that asks for the new layout. `record` is that of the step before."""
    labels = dict(node.labels)
    label = labels.get(CONFIG_LABEL)
    way_back = label if label and labels.get(STATE_LABEL) == SUCCESS else None
    return MigRecord(
        change,
        config=next(name for name in names_of(after(change)) if name != label),
        config_written_at=record.change.step_at,
        config_before=way_back or config_name(before(change)),
        offered_before=offered_by(node),
    )


def with_change(record: MigRecord, change: MigChange) -> MigRecord:
    """Return the record of a later step, which asks for the old layout if it is to go back."""
    if change.step is MigStep.REVERTING and record.change.step is not MigStep.REVERTING:
        return replace(record, change=change, config=record.config_before, is_last_try=False)
    return replace(record, change=change)


def is_in_place(record: MigRecord, node: Node) -> bool:
    labels = dict(node.labels)
    has_succeeded = labels.get(CONFIG_LABEL) == record.config and labels.get(STATE_LABEL) == SUCCESS
    return has_succeeded and offered_by(node) == _to_be_offered(record)


def after_answer(record: MigRecord, node: Node, date: float, config_delay: float) -> MigRecord:
    """Return the record once mig-manager's answer is taken in, if it has given one."""
    labels = dict(node.labels)
    change = record.change
    state = labels.get(STATE_LABEL)
    is_broken = change.step is MigStep.BROKEN
    if (label := labels.get(CONFIG_LABEL)) != record.config:
        if is_broken and state != SUCCESS:
            return record
        problem = f"someone else has set {CONFIG_LABEL} to {label or 'nothing'}"
        return replace(record, change=change.called_off(date, problem))
    if is_in_place(record, node):
        return with_change(record, change.after_attempt(date, None))
    if state != FAILED or is_broken:
        return record
    if record.is_last_try or not record.config.startswith(CONFIG_PREFIX):
        problem = f"mig-manager failed to apply {record.config}"
        return with_change(record, change.after_attempt(date, problem))
    if date < record.config_written_at + config_delay:
        return record
    first = record.config.removesuffix(_SECOND_NAME)
    other = first + _SECOND_NAME if record.config == first else first
    return replace(record, config=other, is_last_try=True)


def describe_wait(node: Node) -> str:
    """Return a clause on what was still missing at a deadline."""
    state = dict(node.labels).get(STATE_LABEL)
    if state == SUCCESS:
        return "mig-manager has succeeded, but the device plugin offers other GPUs"
    return f"mig-manager's state is {state}" if state else "mig-manager has not answered"
