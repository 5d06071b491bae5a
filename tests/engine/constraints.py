"""These helpers state a task's constraints briefly."""

from giveway._model.constraints import (
    NODE_NAME,
    Constraints,
    NodeRequirements,
    Op,
    PodAffinityTerm,
    Requirement,
    TopologySpread,
)


def pods_of(app, domain=NODE_NAME):
    return PodAffinityTerm((Requirement("app", Op.IN, (app,)),), domain, f"{app} by {domain}")


def constraints(app="", *, affinity=(), apart=(), spread=None, zone=None):
    selectors = [("zone", ((Requirement("zone", Op.IN, (zone,)),),))] if zone else []
    return Constraints(
        labels=(("app", app),),
        nodes=NodeRequirements(tuple(selectors)),
        affinity=tuple(affinity),
        anti_affinity=tuple(apart),
        spread=(TopologySpread(spread, 1, NodeRequirements()),) if spread else (),
    )


def in_zone(zone):
    return (("zone", zone),)
