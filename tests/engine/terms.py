"""Short ways to state a part's terms."""

from giveway._model.constraints import NODE_NAME, Check, NodeRule, Op, Peers, Spread, Terms


def peers(app, domain=NODE_NAME):
    return Peers((Check("app", Op.IN, (app,)),), domain, f"{app} by {domain}")


def terms(app="", *, near=(), apart=(), spread=None, zone=None):
    selectors = [("zone", ((Check("zone", Op.IN, (zone,)),),))] if zone else []
    return Terms(
        labels=(("app", app),),
        nodes=NodeRule(tuple(selectors)),
        near=tuple(near),
        apart=tuple(apart),
        spread=(Spread(spread, 1, NodeRule()),) if spread else (),
    )


def in_zone(zone):
    return (("zone", zone),)
