"""Affinity, anti-affinity and spread, kept true through a trial as parts come and go."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from giveway._engine.cluster import Cluster
from giveway._engine.entry import JobInfo
from giveway._engine.host import NodeInfo
from giveway._engine.residents import Residents, is_among
from giveway._engine.room import largest_first
from giveway._model.constraints import NODE_NAME, PodAffinityTerm, TopologySpread
from giveway._model.resources import Request, Task

T = TypeVar("T")
Domain = tuple[str, str]

_DOMAINS_TRIED = 16
_SPREAD_WEIGHT = 100


class _Evenness:
    """The peers of one spread rule in each domain that counts."""

    def __init__(self, cluster: Cluster, rule: TopologySpread) -> None:
        self.rule = rule
        key = rule.term.topology_key
        self._domains = {
            host: host.suits.labels[key]
            for host in cluster.hosts.values()
            if key in host.suits.labels and not host.suits.objection_by(rule.nodes)
        }
        self._counts = dict.fromkeys(self._domains.values(), 0)
        self._least: int | None = None

    def add(self, host: NodeInfo, count: int) -> None:
        if host in self._domains:
            self._counts[self._domains[host]] += count
            self._least = None

    def excess(self, host: NodeInfo) -> int | None:
        """How far the host's domain is above the emptiest. None if it is in no domain."""
        domain = host.suits.labels.get(self.rule.term.topology_key)
        if domain is None:
            return None
        if self._least is None:
            enough = len(self._counts) >= self.rule.min_domains
            self._least = min(self._counts.values()) if enough else 0
        return self._counts.get(domain, 0) - self._least


class Company:
    """One claimant's view of its neighbours. Spread counts only the first of the `books`."""

    def __init__(self, cluster: Cluster, demand: Request, books: Sequence[Residents]) -> None:
        self._ours = ours = dict.fromkeys(
            part.constraints for part in demand.tasks if part.constraints
        )
        self._present: dict[PodAffinityTerm, Counter[str]] = {}
        self._repelled: dict[PodAffinityTerm, Counter[str]] = {}
        self._evenness: dict[TopologySpread, _Evenness] = {}
        self.barred: set[Domain] = set()
        """Where a group that wants to be together may not begin."""
        self.begun_in: Domain | None = None
        for terms in ours:
            for peers in (
                *terms.affinity,
                *terms.anti_affinity,
                *(peers for _, peers in terms.preferred_pods),
            ):
                self._present[peers] = Counter()
            for rule in terms.spread:
                self._evenness[rule] = _Evenness(cluster, rule)
        for book in books if ours else ():
            self._read(book, with_spread=book is books[0])
        self.matters = bool(self._present or self._repelled or self._evenness)

    @property
    def reaches_past_a_host(self) -> bool:
        """Whether placing a part can change which other hosts suit the next."""
        wide = (peers.topology_key != NODE_NAME for peers in self._present)
        return bool(self._evenness) or any(wide)

    def _read(self, book: Residents, with_spread: bool) -> None:
        for peers, counts in self._present.items():
            for host, count in _hosts_of(book, peers):
                _add(counts, peers, host, count)
        for rule, evenness in self._evenness.items() if with_spread else ():
            for host, count in _hosts_of(book, rule.term):
                evenness.add(host, count)
        for peers, hosts in book.repelling.items():
            if self._has_one_of(peers):
                for host, count in hosts.items():
                    _add(self._repelled.setdefault(peers, Counter()), peers, host, count)

    def _has_one_of(self, peers: PodAffinityTerm) -> bool:
        return any(is_among(peers, terms.labels) for terms in self._ours)

    def shift(self, host: NodeInfo, part: Task, sign: int) -> None:
        """A part arrives on (+1) or leaves (-1) a host."""
        terms = part.constraints
        if terms is None or not self.matters:
            return
        for peers, counts in self._present.items():
            if is_among(peers, terms.labels):
                _add(counts, peers, host, sign)
        for rule, evenness in self._evenness.items():
            if is_among(rule.term, terms.labels):
                evenness.add(host, sign)
        for peers in filter(self._has_one_of, terms.anti_affinity):
            _add(self._repelled.setdefault(peers, Counter()), peers, host, sign)

    def place(self, host: NodeInfo, part: Task) -> None:
        for peers in part.constraints.affinity if part.constraints else ():
            if not self._present[peers] and self.begun_in is None:
                self.begun_in = (peers.topology_key, host.suits.labels[peers.topology_key])
        self.shift(host, part, +1)

    def depends_on(self, entry: JobInfo) -> bool:
        """Whether displacing the job would take away company that the claimant needs."""
        return self.matters and any(
            spot.task.constraints and is_among(peers, spot.task.constraints.labels)
            for terms in self._ours
            for peers in terms.affinity
            for spot in entry.placement
        )

    def objection(self, host: NodeInfo, part: Task) -> str | None:
        terms = part.constraints
        if terms is None or not self.matters:
            return None
        for rule in terms.spread:
            excess = self._evenness[rule].excess(host)
            own = is_among(rule.term, terms.labels)
            if rule.required and (excess is None or excess + own > rule.max_skew):
                return rule.term.description
        return self.clash(host, part) or self.loneliness(host, part)

    def clash(self, host: NodeInfo, part: Task) -> str | None:
        terms, labels = part.constraints, host.suits.labels
        if terms is None:
            return None
        for peers in terms.anti_affinity:
            if labels.get(peers.topology_key) in self._present[peers]:
                return peers.description
        for peers, counts in self._repelled.items():
            if labels.get(peers.topology_key) in counts and is_among(peers, terms.labels):
                return peers.description
        return None

    def loneliness(self, host: NodeInfo, part: Task) -> str | None:
        if (terms := part.constraints) is None:
            return None
        # The first of a group that wants to be together has nobody to join.
        first = all(not self._present[p] and is_among(p, terms.labels) for p in terms.affinity)
        for peers in terms.affinity:
            domain = host.suits.labels.get(peers.topology_key)
            if domain is None or (peers.topology_key, domain) in self.barred:
                return peers.description
            if not first and domain not in self._present[peers]:
                return peers.description
        return None

    def dislike(self, host: NodeInfo, part: Task) -> int:
        terms = part.constraints
        if terms is None or not self.matters:
            return 0
        total = 0
        for weight, peers in terms.preferred_pods:
            counts, domain = self._present[peers], host.suits.labels.get(peers.topology_key)
            if weight < 0 and domain is not None:
                total -= weight * counts[domain]
            elif weight > 0 and counts and domain not in counts:
                total += weight
        for rule in terms.spread:
            if not rule.required:
                excess = self._evenness[rule].excess(host)
                total += _SPREAD_WEIGHT * (1 << 20 if excess is None else max(0, excess))
        return total


def _hosts_of(book: Residents, peers: PodAffinityTerm) -> Iterable[tuple[NodeInfo, int]]:
    for labels, hosts in book.by_labels.items():
        if is_among(peers, labels):
            yield from hosts.items()


def _add(counts: Counter[str], peers: PodAffinityTerm, host: NodeInfo, count: int) -> None:
    domain = host.suits.labels.get(peers.topology_key)
    if domain is not None:
        counts[domain] += count
        if not counts[domain]:
            del counts[domain]


def placing_order(demand: Request) -> list[Task]:
    """The largest first, but a part that must join others after them."""
    return sorted(largest_first(demand), key=_must_join_others)


def _must_join_others(part: Task) -> bool:
    terms = part.constraints
    return terms is not None and not all(is_among(peers, terms.labels) for peers in terms.affinity)


def in_some_domain(
    cluster: Cluster,
    demand: Request,
    books: Sequence[Residents],
    supply: Callable[[NodeInfo], int],
    attempt: Callable[[Company], T | None],
) -> T | None:
    """Make an attempt again if it failed after choosing where a gang that keeps together begins."""
    barred = _too_small(cluster, demand, supply) if len(demand.tasks) > 1 else set()
    for _ in range(_DOMAINS_TRIED):
        company = Company(cluster, demand, books)
        company.barred = barred
        found = attempt(company)
        if found is not None or company.begun_in is None or len(demand.tasks) == 1:
            return found
        barred.add(company.begun_in)
    return None


def _too_small(cluster: Cluster, demand: Request, supply: Callable[[NodeInfo], int]) -> set[Domain]:
    needs: Counter[PodAffinityTerm] = Counter()
    for part in demand.tasks:
        for peers in part.constraints.affinity if part.constraints else ():
            needs[peers] += part.gpus
    small: set[Domain] = set()
    for peers, gpus in needs.items():
        has: Counter[str] = Counter()
        for host in cluster.hosts.values():
            has[host.suits.labels.get(peers.topology_key, "")] += supply(host)
        # With company in several domains already, the gang need not keep to one.
        if not any(_hosts_of(cluster.on_paper, peers)):
            small.update(
                (peers.topology_key, domain) for domain, total in has.items() if total < gpus
            )
    return small
