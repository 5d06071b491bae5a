"""These helpers make nodes that offer devices, make claims on them, and check what was given.

A node offers its cards as "gpu", those of one model under its name, a quarter of any card as
"quarter", its NICs as "nic", and the partitions of cards that can be cut as "1g" and "2g", or
both as "slice".
"""

from collections import Counter, defaultdict

from giveway._model.claims import AttributeRule, Claims, DeviceChoice, DeviceOffer
from giveway._model.resources import WHOLE, Device, Node

QUARTERS = 4
PARTITIONS = {"1g": [(0,), (1,), (2,), (3,)], "2g": [(0, 1), (1, 2)]}
"""The quarters of a card that each placement of a profile takes."""
PROFILES = {"1g": "1g.10gb", "2g": "2g.20gb"}


def offering(name, models, *, nics=0, cut=(), per_root=2):
    """Make a node with a card of each of these models, of which those in `cut` can be cut."""
    offers = defaultdict(list)
    extended = {}
    devices = []
    for number, model in enumerate(models):
        card = f"{name}/gpu-{number}"
        devices.append(Device(model, id=card))
        root = f"root-{number // per_root}"
        about = {"attributes": {"root": root, "card": card}, "location": (root,)}
        for key in ("gpu", model):
            offers[key].append(DeviceOffer(card, card, WHOLE, **about))
        if number not in cut:
            offers["quarter"].append(DeviceOffer(card, card, WHOLE // QUARTERS, **about))
            continue
        for profile, placements in PARTITIONS.items():
            for quarters in placements:
                counters = {f"{card}:{quarter}": 1 for quarter in quarters}
                extended |= counters
                share = len(quarters) * WHOLE // QUARTERS
                device = f"{card}-{profile}-{quarters[0]}"
                consumes = tuple(counters.items())
                offer = DeviceOffer(
                    device, card, share, consumes, **about, profile=PROFILES[profile]
                )
                for key in (profile, "slice"):
                    offers[key].append(offer)
    for number in range(nics):
        nic, root = f"{name}/nic-{number}", f"root-{number}"
        extended[nic] = 1
        offers["nic"].append(DeviceOffer(nic, "", 0, ((nic, 1),), {"root": root}, (root,)))
    by_key = {key: tuple(some) for key, some in offers.items()}
    return Node(name, tuple(devices), extended=tuple(extended.items()), offers=by_key)


def claiming(*requests, same=None, distinct=None):
    """Each request is written as "2 gpu", "all gpu" or "1 A or 2 B". Rules are on all of them."""
    lists = []
    for position, request in enumerate(requests):
        choices = [each.split() for each in request.split(" or ")]
        lists.append(
            tuple(
                DeviceChoice(f"r{position}/{index}", key, None if count == "all" else int(count))
                for index, (count, key) in enumerate(choices)
            )
        )
    names = tuple(choice.name for choices in lists for choice in choices)
    rules = [AttributeRule(same, names)] if same else []
    rules += [AttributeRule(distinct, names, distinct=True)] if distinct else []
    gpu_count = sum(
        next((choice.count or 1 for choice in choices if choice.key != "nic"), 0)
        for choices in lists
    )
    without = all(any(choice.key == "nic" for choice in choices) for choices in lists)
    return Claims(tuple(lists), tuple(rules), gpu_count, may_do_without=without)


def random_node(name, chance):
    models = chance.choice(["AA", "AAAA", "AAAA", "BBBB", "AABB", "AAAAAA"])
    return offering(name, models, nics=chance.randint(0, 2), cut=chance.choice([(), (), (0, 1)]))


def random_claims(chance):
    requests = ["1 gpu", "1 gpu", "2 gpu", "1 A", "2 B", "1 nic", "1 quarter", "2 quarter", "1 1g"]
    requests += ["2 1g", "1 2g", "all B", "all nic", "1 B or 2 A", "4 gpu or 1 gpu", "1 A or 1 nic"]
    requests += ["1 slice", "3 slice", "3 gpu"]
    rules = chance.choice([{}] * 4 + [{"same": "root"}, {"same": "card"}, {"distinct": "root"}])
    return claiming(*chance.choices(requests, k=chance.choice([1, 1, 1, 2, 2, 3])), **rules)


def meets(node, claims, given):
    """Say whether offers, listed by the name of their choice, meet claims. Room is not checked."""
    for choices in claims.requests:
        taken = [choice for choice in choices if given.get(choice.name)]
        if len(taken) != 1:
            return False
        [choice] = taken
        offered = node.offers.get(choice.key, ())
        devices = {offer.device for offer in given[choice.name] if offer in offered}
        if not len(devices) == len(given[choice.name]) == (choice.count or len(offered)):
            return False
    for rule in claims.rules:
        offers = [offer for name in rule.choices for offer in given.get(name, ())]
        values = [offer.attributes.get(rule.attribute) for offer in offers]
        if None in values or len(set(values)) != (len(values) if rule.distinct else 1):
            return False
    return True


def has_room(node, takers):
    """Say whether a node could hold all of these offers, or claimed devices, at once."""
    left = Counter(dict(node.extended)) + Counter(
        {each.id: each.slice.size for each in node.devices}
    )
    for each in takers:
        left.subtract({each.gpu: each.share, **dict(each.consumes)})
    return min(left.values()) >= 0


def check_claims(node, binding, everyone_here):
    claims = binding.task.claims
    keys = {choice.name: choice.key for choices in claims.requests for choice in choices}
    given = defaultdict(list)
    for each in binding.claimed:
        [offer] = [offer for offer in node.offers[keys[each.choice]] if offer.device == each.device]
        assert (each.gpu, each.share, each.consumes) == (offer.gpu, offer.share, offer.consumes)
        given[each.choice].append(offer)
    assert meets(node, claims, given), "its claims are not met"
    claimed = [each for other in everyone_here for each in other.claimed]
    assert has_room(node, claimed), "a device is given twice"
    if claims.gpu_count:
        shares = Counter()
        for each in binding.claimed:
            shares[each.gpu] += each.share
        held = {node.devices[number].id: share for number, share in binding.shares_by_device()}
        assert held == +shares, "charged for other devices"
        profiles = sorted(each.profile for each in binding.claimed if each.profile)
        assert list(binding.task.claimed_slices) == profiles, "charged for other slices"
        assert binding.task.gpus == shares.total(), "charged for another amount"
