"""This program holds memory on its first CUDA device, and keeps that busy or leaves it idle.

Arguments: `busy` or `idle`, and the MiB to hold. It prints the UUIDs that it sees, and its id.
"""

import ctypes
import os
import signal
import sys

from giveway._sources.cuda.probe import Cuda

# One thread watches the clock for about a twentieth of a second.
SPIN = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin() {
    .reg .u64 until, now;
    .reg .pred is_early;
    mov.u64 until, %clock64;
    add.u64 until, until, 100000000;
again:
    mov.u64 now, %clock64;
    setp.lt.u64 is_early, now, until;
    @is_early bra again;
    ret;
}
"""

if __name__ == "__main__":
    mode, mib = sys.argv[1:]
    cuda = Cuda()
    devices = cuda.devices()
    cuda.allocate(devices[0], int(mib) << 20)
    module = cuda.get(ctypes.c_void_p, "cuModuleLoadData", SPIN)
    kernel = cuda.get(ctypes.c_void_p, "cuModuleGetFunction", module, b"spin")
    print(f"sees {' '.join(map(cuda.uuid_of, devices))} as pid {os.getpid()}.", flush=True)
    while mode == "busy":
        cuda.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        cuda.call("cuCtxSynchronize")
    signal.pause()
