"""This script joins two ranks on two nodes, whose host names both stand for loopback.

Run it in a network namespace and a host name of its own. Each node is a namespace, with one
interface that leads nowhere and one that leads to the other node. PyTorch's fake process group
stands in for NCCL. The argument is an empty folder.
"""

import ctypes
import os
import socket
import subprocess
import sys
from datetime import timedelta

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401

from giveway.checkpoint import CheckpointError, _gloo

CLONE_NEWNET = 0x40000000
SETTINGS = [
    {"NCCL_SOCKET_IFNAME": "link"},
    {"NCCL_SOCKET_IFNAME": "^docker"},
    {"NCCL_SOCKET_IFNAME": "=docker,link0"},
    {"LOCAL_WORLD_SIZE": "1"},
    {"NCCL_SOCKET_IFNAME": "link", "GLOO_SOCKET_IFNAME": "lo"},
]


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


socket.sethostname("localhost")
child = os.fork()
rank = 0 if child else 1
store = dist.FileStore(f"{sys.argv[1]}/store", 2)
if rank:
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
ip("link set lo up", "link add docker0 type veth peer name unused")
ip(f"address add 192.0.2.{rank + 1}/32 dev docker0", "link set docker0 up")
if rank:
    ip(f"link add link0 type veth peer name link0 netns {os.getppid()}")
    store.set("linked", "")
store.wait(["linked"])
ip(f"address add 198.51.100.{rank + 1}/24 dev link0", "link set link0 up")

for number, settings in enumerate(SETTINGS):
    os.environ.update(settings)
    if "GLOO_SOCKET_IFNAME" in settings:
        _gloo._CONNECT_TIMEOUT = timedelta(seconds=1)
    dist.init_process_group("fake", None, None, 2, rank, dist.PrefixStore(str(number), store))
    try:
        outcome = _gloo.current_ranks().gather(rank)
    except CheckpointError as error:
        outcome = error
    if rank == 0:
        print(outcome, flush=True)
    dist.destroy_process_group()
    for name in settings:
        del os.environ[name]
    assert "GLOO_SOCKET_IFNAME" not in os.environ
if child:
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
