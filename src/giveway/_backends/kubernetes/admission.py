"""This module judges a Job's team, tier and time limit, as the scheduler would for its pods."""

import re
from typing import Any

import msgspec

from giveway._kube.objects.batch import JobWithTemplate
from giveway._kube.objects.core import Pod
from giveway._kube.objects.meta import ObjectMeta
from giveway._kube.translate.attributes import QUEUE_KEYS, JobAttributes, attributes_of
from giveway._kube.translate.keys import PREFIX, Keys
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.steering import blamed_on_changes, changes_in
from giveway._kube.translate.workloads.workload import Workload
from giveway._policy.admission import tier_of_priority
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError

_OPTIONS = ("team", "tier", "time-limit", "deadline", "escalate")
_JUDGED = {*(PREFIX + name for name in _OPTIONS), *QUEUE_KEYS, "kueue.x-k8s.io/priority-class"}
_KEY_OF_AN_OPTION = re.compile(rf"{re.escape(PREFIX)}(new-)?(?=({'|'.join(_OPTIONS)}|gpu-model)\b)")


def admitted_as(
    manifest: dict[str, Any], rules: Policy | None, changes: Keys | None = None
) -> JobAttributes | None:
    """Return None if that cannot be told here. Raise UserError if the Job would be refused."""
    if rules is None:
        return None
    job = msgspec.convert(manifest, JobWithTemplate)
    template = job.spec.template
    all_changes = changes_in({**template.metadata.keys, **job.metadata.keys, **(changes or {})})
    keys = job.metadata.keys | template.metadata.keys
    keys = {key: value for key, value in keys.items() if key in _JUDGED}
    # A class may select a tier by its value, which only a pod is given.
    priority_class = template.spec.priority_class_name
    is_by_value = priority_class and not tier_of_priority(rules, priority_class, None)
    if is_by_value and f"{PREFIX}tier" not in keys:
        return None
    spec = type(template.spec)(priority_class_name=priority_class)
    pod = Pod(ObjectMeta(namespace=job.metadata.namespace), spec)
    try:
        return attributes_of(pod, Workload(keys=keys), rules, [], all_changes)
    except NotSchedulable as error:
        raise UserError(in_words_of_options(str(blamed_on_changes(error, all_changes)))) from None


def in_words_of_options(refusal: str) -> str:
    """The scheduler names a key, where the user has typed the option of that name."""
    return _KEY_OF_AN_OPTION.sub("--", refusal)
