"""This is the child process that calls CUDA's driver library, which needs no toolkit or framework.

It prints one line of JSON in the shape of `reader.CudaReading`, and lives until its input ends.
With the argument `use`, it also writes to the first device's memory and reads that back.
"""

import ctypes
import json
import sys
import uuid
from typing import Any

_BYTES_USED = 16 << 20
_PATTERN = 0xA5


class CudaError(Exception):
    """A call to CUDA failed."""


class Cuda:
    """This is NVIDIA's driver library. A call that fails raises CudaError."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(name))
            raise CudaError(f"{function} gave {name.value.decode() if name.value else code}")

    def get(self, kind: Any, function: str, *arguments: Any) -> Any:
        """Call a function that writes its result, of this C type, to its first argument."""
        result = kind()
        self.call(function, ctypes.byref(result), *arguments)
        return result

    def devices(self) -> list[ctypes.c_int]:
        self.call("cuInit", 0)
        count = self.get(ctypes.c_int, "cuDeviceGetCount").value
        return [self.get(ctypes.c_int, "cuDeviceGet", ordinal) for ordinal in range(count)]

    def uuid_of(self, device: ctypes.c_int) -> str:
        # The first version of this call gives a MIG slice the UUID of its GPU.
        raw = self.get(ctypes.c_ubyte * 16, "cuDeviceGetUuid_v2", device)
        return str(uuid.UUID(bytes=bytes(raw)))

    def allocate(self, device: ctypes.c_int, size: int) -> ctypes.c_uint64:
        """Make the device the current one, and return the address of so many bytes on it."""
        self.call("cuCtxSetCurrent", self.get(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", device))
        address: ctypes.c_uint64 = self.get(ctypes.c_uint64, "cuMemAlloc_v2", ctypes.c_size_t(size))
        return address


def _use(cuda: Cuda, device: ctypes.c_int) -> None:
    address = cuda.allocate(device, _BYTES_USED)
    size = ctypes.c_size_t(_BYTES_USED)
    cuda.call("cuMemsetD8_v2", address, ctypes.c_ubyte(_PATTERN), size)
    copy = cuda.get(ctypes.c_ubyte * _BYTES_USED, "cuMemcpyDtoH_v2", address, size)
    if bytes(copy).count(_PATTERN) != _BYTES_USED:
        raise CudaError("its memory did not return what was written to it")


def main() -> None:
    reading: dict[str, object] = {}
    try:
        cuda = Cuda()
        version = cuda.get(ctypes.c_int, "cuDriverGetVersion").value
        reading["version"] = f"{version // 1000}.{version % 1000 // 10}"
        devices = cuda.devices()
        reading["devices"] = [cuda.uuid_of(device) for device in devices]
        if devices and sys.argv[1:] == ["use"]:
            _use(cuda, devices[0])
    except OSError:
        reading["error"] = "libcuda.so.1 cannot be loaded"
    except AttributeError:
        reading["error"] = "libcuda.so.1 is older than CUDA 11.4"
    except CudaError as error:
        reading["error"] = str(error)
    print(json.dumps(reading), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
