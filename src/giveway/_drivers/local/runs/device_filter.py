"""This module closes device files to a control group.

In cgroup v2 that takes a BPF program, which the kernel runs whenever a member opens a device.
The numbers here are those of linux/bpf.h.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable
from pathlib import Path

DeviceNumber = tuple[int, int]
"""The major and minor number of a character device."""

# The C library has no function for this call.
_BPF = {"x86_64": 321, "aarch64": 280, "ppc64le": 361}.get(os.uname().machine)
_PROG_LOAD = 5
_PROG_ATTACH = 8
_PROG_TYPE_CGROUP_DEVICE = 15
_ATTACH_TO_CGROUP_DEVICE = 6
_ALLOW_MULTI = 2

# These are the instructions that the program uses.
_LOAD_WORD = 0x61
_AND = 0x57
_OR_REGISTER = 0x4F
_SHIFT_LEFT = 0x67
_SKIP_IF_EQUAL = 0x15
_SKIP_UNLESS_EQUAL = 0x55
_SET = 0xB7
_EXIT = 0x95

# Register 0 takes the verdict. Register 1 points to three words: the kind, major and minor.
_VERDICT, _REQUEST, _KIND, _MAJOR, _MINOR = range(5)
_CHARACTER_DEVICE = 2
_MINOR_BITS = 20
_INSTRUCTION = struct.Struct("<BBhi")


def close_devices(group: Path, closed: Iterable[DeviceNumber]) -> None:
    """Have the kernel refuse these devices to the group, for as long as the group exists."""
    code = _program(closed)
    instructions = ctypes.create_string_buffer(code)
    licence = ctypes.create_string_buffer(b"Apache-2.0")
    addresses = (ctypes.addressof(instructions), ctypes.addressof(licence))
    count = len(code) // _INSTRUCTION.size
    program = _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, count, *addresses))
    try:
        folder = os.open(group, os.O_RDONLY | os.O_DIRECTORY)
        try:
            request = (folder, program, _ATTACH_TO_CGROUP_DEVICE, _ALLOW_MULTI)
            _bpf(_PROG_ATTACH, struct.pack("IIII", *request))
        finally:
            os.close(folder)
    finally:
        os.close(program)


def _program(closed: Iterable[DeviceNumber]) -> bytes:
    allow = _instruction(_SET, _VERDICT, value=1) + _instruction(_EXIT)
    refuse = _instruction(_SET, _VERDICT, value=0) + _instruction(_EXIT)
    code = [
        _instruction(_LOAD_WORD, _KIND, _REQUEST, offset=0),
        _instruction(_AND, _KIND, value=0xFFFF),  # The upper half says what access is wanted.
        _instruction(_SKIP_IF_EQUAL, _KIND, offset=2, value=_CHARACTER_DEVICE),
        allow,
        _instruction(_LOAD_WORD, _MAJOR, _REQUEST, offset=4),
        _instruction(_LOAD_WORD, _MINOR, _REQUEST, offset=8),
        _instruction(_SHIFT_LEFT, _MAJOR, value=_MINOR_BITS),
        _instruction(_OR_REGISTER, _MAJOR, _MINOR),
    ]
    for major, minor in closed:
        both = major << _MINOR_BITS | minor
        code += [_instruction(_SKIP_UNLESS_EQUAL, _MAJOR, offset=2, value=both), refuse]
    return b"".join([*code, allow])


def _instruction(
    operation: int, target: int = 0, source: int = 0, *, offset: int = 0, value: int = 0
) -> bytes:
    return _INSTRUCTION.pack(operation, source << 4 | target, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    if _BPF is None:
        raise OSError(errno.ENOSYS, "the call is not known on this kind of processor")
    libc = ctypes.CDLL(None, use_errno=True)
    number, size = ctypes.c_long(_BPF), ctypes.c_long(len(attributes))
    result: int = libc.syscall(number, ctypes.c_long(command), attributes, size)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
