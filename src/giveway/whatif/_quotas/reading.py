"""Telling whose quotas a file holds."""

from collections import defaultdict
from collections.abc import Sequence

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line
from giveway._sources.files.documents import dig, has_key, items_of, read_documents
from giveway._sources.files.kubectl import kind_of
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.fleets import read_fleet
from giveway._sources.history.formats import parse_history
from giveway._sources.records import History
from giveway.whatif._inputs import is_ledger, read_history
from giveway.whatif._quotas.amounts import Object, name_of
from giveway.whatif._quotas.draft import Draft
from giveway.whatif._quotas.kueue import take_kueue
from giveway.whatif._quotas.queues import take_kai, take_volcano
from giveway.whatif._quotas.slurm import SlurmLimits, is_sacctmgr
from giveway.whatif._quotas.suggesting import suggested

_HOW = "Save them with: kubectl get KINDS -A -o yaml"
_OF_A_HISTORY = ("pods", "nodes", "jobs.batch")


def draft_from_history(history: History, nodes: str | None) -> Draft:
    return suggested(history, read_fleet(nodes) if nodes else history.fleet)


def draft_from(
    files: Sequence[str], nodes: str | None, dates: DateOrder | None, window: float | None
) -> Draft:
    objects: dict[str, list[Object]] = defaultdict(list)
    slurm, draft = SlurmLimits(), Draft()
    for name in files:
        if len(files) == 1 and is_ledger(name):
            return draft_from_history(read_history(name, window=window), nodes)
        with TextFile(name) as file:
            if is_sacctmgr(file):
                slurm.read(file)
            elif not (has_key(file, ["apiVersion"]) and _take_objects(file, objects)):
                if len(files) == 1:
                    return draft_from_history(parse_history(file, dates), nodes)
                file.fail("it holds no quotas. Give a history alone, to have some suggested.")
    try:
        for take in (take_kueue, take_volcano, take_kai):
            take(objects, draft)
        slurm.write(draft)
    except (ValueError, RecursionError) as error:
        cause = one_line(str(error)) if isinstance(error, ValueError) else "cohorts nest too deeply"
        raise UserError(f"{', '.join(files)}: a quota cannot be read: {cause}") from None
    if not (draft.teams or draft.tiers):
        raise UserError(f"{', '.join(files)}: there is no ClusterQueue, Queue or account. {_HOW}")
    for each in objects["priorityclasss.scheduling.k8s.io"]:
        draft.drop("a PriorityClass, which a tier's priority_classes can name", name_of(each))
    for each in objects["resourcequotas"]:
        draft.drop("a ResourceQuota, which Kubernetes goes on enforcing", name_of(each))
    return draft


def _take_objects(file: TextFile, objects: dict[str, list[Object]]) -> bool:
    """False if it has pods and no queues, and so is a history."""
    kinds = set()
    for _, document in read_documents(file, _HOW):
        for raw in items_of(document):
            if not (dig(raw, "kind") and dig(raw, "metadata", "name")):
                file.fail(f"it holds something other than named Kubernetes objects. {_HOW}")
            kinds.add(kind := kind_of(raw))
            objects[kind] += [raw] * (kind not in _OF_A_HISTORY)
    return "pods" not in kinds or any("queues" in kind for kind in kinds)
