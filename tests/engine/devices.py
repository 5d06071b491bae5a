"""Cards that are cut up, and wishes for them."""

from giveway._model import mig
from giveway._model.resources import WHOLE, Card, Slice, Way, Wish

GIB = 1024


def mig_slices(*profiles, model="H100"):
    return [
        Card(model, memory=mig.memory_of(model, p), slice=mig.slice_of(model, p)) for p in profiles
    ]


def replicas(cards, each, model="T4"):
    cut = Slice(WHOLE // each, replicas=each)
    return [Card(model, memory=16 * GIB // each, slice=cut)] * (cards * each)


def memory(mib):
    return Wish((Way.SHARE,), mib)


def isolated(mib=0):
    return Wish((Way.MIG, Way.WHOLE), mib)


def profile(name):
    return Wish((Way.MIG,), profile=name)


SHARED = Wish((Way.REPLICA, Way.MIG, Way.WHOLE))
