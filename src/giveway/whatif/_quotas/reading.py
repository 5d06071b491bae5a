"""This module works out whose quotas the user's files hold, and drafts a policy from them."""

from collections.abc import Sequence

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line
from giveway._sources.files.documents import dig, has_key, items_of
from giveway._sources.files.kubectl import kind_of
from giveway._sources.files.notation import DateOrder
from giveway._sources.files.text_file import TextFile
from giveway._sources.files.whole_lists import WholeLists
from giveway._sources.history.fleets import read_fleet
from giveway._sources.history.formats import parse_history
from giveway._sources.history.wrong_files import fail_if_known_kind
from giveway._sources.records import History
from giveway.whatif._inputs import is_ledger, read_history
from giveway.whatif._quotas.draft import Draft
from giveway.whatif._quotas.from_history import suggest_guarantees
from giveway.whatif._quotas.kai import add_kai
from giveway.whatif._quotas.kueue import add_kueue
from giveway.whatif._quotas.manifests import Manifest, Manifests
from giveway.whatif._quotas.slurm import SlurmListings, is_sacctmgr
from giveway.whatif._quotas.volcano import add_volcano

_HOW_TO_SAVE = "Save them with: kubectl get KINDS -A -o yaml"
_HISTORY_KINDS = ("pods", "nodes", "jobs.batch")


def draft_from_history(history: History, nodes: str | None) -> Draft:
    """Suggest guarantees that fit `nodes`, or else the history's own fleet."""
    return suggest_guarantees(history, read_fleet(nodes) if nodes else history.fleet)


def draft_from(
    files: Sequence[str], nodes: str | None, dates: DateOrder | None, window: float | None
) -> Draft:
    """Draft a policy from files of quotas, or from one history. The options are for a history."""
    is_one_file = len(files) == 1
    if is_one_file and is_ledger(files[0]):
        return draft_from_history(read_history(files[0], window=window), nodes)

    manifests = Manifests()
    slurm = SlurmListings()
    lists = WholeLists(_HOW_TO_SAVE)
    for name in files:
        with TextFile(name) as file:
            if _read_quotas(file, lists, manifests, slurm):
                continue
            if not is_one_file:
                fail_if_known_kind(file)
                file.fail("it holds no quotas. To get suggestions from a history, give it alone.")
            return draft_from_history(parse_history(file, dates), nodes)
    lists.check_pages()
    return _draft_from_quotas(manifests, slurm, ", ".join(files))


def _read_quotas(
    file: TextFile, lists: WholeLists, manifests: Manifests, slurm: SlurmListings
) -> bool:
    """Read a file of quotas. Return False if it seems to be a history instead."""
    if is_sacctmgr(file):
        slurm.read(file)
        return True
    if not has_key(file, ["apiVersion"]):
        return False
    kinds = set()
    for _, document in lists.read(file):
        for raw in items_of(document):
            if not (dig(raw, "kind") and dig(raw, "metadata", "name")):
                file.fail(f"it holds something other than named Kubernetes objects. {_HOW_TO_SAVE}")
            kind = kind_of(raw)
            kinds.add(kind)
            if kind not in _HISTORY_KINDS:  # They can be many, and are not needed here.
                manifests.add(Manifest(raw, file.name))
    return "pods" not in kinds or any("queues" in kind for kind in kinds)


def _draft_from_quotas(manifests: Manifests, slurm: SlurmListings, source: str) -> Draft:
    draft = Draft()
    try:
        add_kueue(manifests, draft)
        add_volcano(manifests, draft)
        add_kai(manifests, draft)
        slurm.add_to(draft)
    except ValueError as error:
        raise UserError(f"{source}: a quota cannot be read: {one_line(str(error))}") from None
    except RecursionError:
        raise UserError(f"{source}: a quota cannot be read: cohorts nest too deeply") from None
    if not (draft.teams or draft.tiers or draft.reservations):
        raise UserError(f"{source}: there is no ClusterQueue, Queue or account. {_HOW_TO_SAVE}")
    draft.close_critical_tier()

    for priority_class in manifests.of_kind("PriorityClass", "scheduling.k8s.io"):
        draft.drop("a PriorityClass, which a tier's priority_classes can name", priority_class.name)
    for quota in manifests.of_kind("ResourceQuota"):
        draft.drop("a ResourceQuota, which Kubernetes still enforces", quota.name)
    return draft
