"""These helpers make partitioned GPUs, and requests for their slices."""

from giveway._model import mig
from giveway._model.resources import WHOLE, Device, DeviceRequest, SharingMode, Slice

GIB = 1024


def mig_slices(*profiles, model="H100"):
    return [
        Device(model, memory=mig.memory_of(model, p), slice=mig.slice_of(model, p))
        for p in profiles
    ]


def replicas(cards, each, model="T4"):
    device_slice = Slice(WHOLE // each, replicas=each)
    return [Device(model, memory=16 * GIB // each, slice=device_slice)] * (cards * each)


def memory(mib):
    return DeviceRequest((SharingMode.SHARE,), mib)


def isolated(mib=0):
    return DeviceRequest((SharingMode.MIG, SharingMode.WHOLE), mib)


def profile(name):
    return DeviceRequest((SharingMode.MIG,), profile=name)


SHARED = DeviceRequest((SharingMode.REPLICA, SharingMode.MIG, SharingMode.WHOLE))
