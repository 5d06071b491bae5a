"""A real Linux with cgroup v2, swap and systemd, under QEMU, for hosts that lack them.

It sees the host's files, and cannot write to them. It has no network.
"""

import base64
import lzma
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tests.support import ROOT, lacking

_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "virtio_blk")

_INIT = """#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod $module; done
/busybox mkdir /host
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mount -t devtmpfs dev /host/dev
/busybox mount -t tmpfs -o mode=755 run /host/run
/busybox mount -t tmpfs -o mode=755 var /host/var
/busybox cp -r /files/* /host/run
/busybox mkswap /host/dev/vda
/busybox swapon /host/dev/vda
export SYSTEMD_UNIT_PATH=/run/units SYSTEMD_GENERATOR_PATH=/run/none
exec /busybox switch_root /host /lib/systemd/systemd --unit=shell.service
"""

# Each line that comes in is a command. The answer is its exit code and its output.
_SHELL = """stty -F /dev/ttyS1 raw -echo
exec </dev/ttyS1 >/dev/ttyS1
cd /var
echo ready
while read -r line; do
    sh -c "$(echo $line | base64 -d)" </dev/null >/run/output 2>&1
    echo $? $(base64 -w0 /run/output)
done
"""


class VirtualMachine:
    """It runs the shipped units, with virtual GPUs and this policy."""

    def __init__(self, folder, policy):
        if platform.machine() != "x86_64":
            lacking("an x86-64 host")
        qemu = shutil.which("qemu-system-x86_64") or lacking("QEMU")
        kernel, modules = _find_kernel()
        self._console = folder / "console"
        with (folder / "swap").open("wb") as swap:
            swap.truncate(512 << 20)
        self._qemu = subprocess.Popen(
            [
                *(qemu, "-nodefaults", "-display", "none", "-no-reboot", "-nic", "none"),
                *("-accel", "tcg", "-cpu", "max", "-m", "1024", "-kernel", kernel),
                *("-initrd", _initramfs(folder / "initramfs", modules, policy)),
                *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"),
                *("-drive", f"file={folder}/swap,format=raw,if=virtio"),
                "-virtfs",
                "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
                *("-serial", f"file:{self._console}", "-serial", "stdio"),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._qemu:
            self._qemu.kill()

    def await_boot(self):
        assert self._read_line() == b"ready\n"

    def attempt(self, script):
        """Run a shell script as root. Return its exit code and all that it printed."""
        self._qemu.stdin.write(base64.b64encode(script.encode()) + b"\n")
        self._qemu.stdin.flush()
        code, *output = self._read_line().split()
        return int(code), base64.b64decode(b"".join(output)).decode()

    def run(self, script):
        code, output = self.attempt(script)
        assert code == 0, f"{script}: {output}\n{self._console.read_text()}"
        return output

    def _read_line(self):
        line = self._qemu.stdout.readline()
        assert line, self._console.read_text()
        return line


def _find_kernel():
    root = Path(os.environ.get("GIVEWAY_TEST_KERNEL", "/"))
    for kernel in sorted(root.glob("boot/vmlinuz-*"), reverse=True):
        version = kernel.name.removeprefix("vmlinuz-")
        for modules in (root / "lib/modules" / version, root / "usr/lib/modules" / version):
            if any(modules.glob("kernel/fs/9p/*")):
                return kernel, modules
    return lacking("Debian's kernel, installed or unpacked in GIVEWAY_TEST_KERNEL")


def _with_dependencies(folder, names, loaded):
    """Add modules to `loaded` in an order in which they load. One with no file is built in."""
    for name in names:
        path = next(folder.rglob(f"{name}.ko*"), None)
        if path and name not in loaded:
            code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            needed = re.search(rb"depends=([^\0]*)", code)[1].decode().split(",")
            _with_dependencies(folder, filter(None, needed), loaded)
            loaded[name] = code
    return loaded


def _units():
    scripts = sysconfig.get_path("scripts")
    units = {path.name: path.read_text() for path in (ROOT / "deploy/systemd").glob("*.service")}
    units["giveway.service"] = (
        units["giveway.service"]
        .replace("/opt/giveway/bin", scripts)
        .replace("/etc/giveway/policy.yaml", "/run/policy.yaml --virtual-gpus 4")
    )
    return units | {
        "sysinit.target": "[Unit]\nDefaultDependencies=no\n",
        "service.d/console.conf": "[Service]\nStandardOutput=append:/dev/console\n",
        "shell.service": (
            f"[Service]\nEnvironment=PATH={scripts}:/usr/bin:/bin\nExecStart=/bin/sh /run/shell\n"
        ),
    }


def _initramfs(folder, modules, policy):
    busybox = shutil.which("busybox") or lacking("a static busybox")
    files = {
        "init": _INIT.encode(),
        "busybox": Path(busybox).read_bytes(),
        "files/shell": _SHELL.encode(),
        "files/policy.yaml": policy.encode(),
        **{f"files/units/{name}": text.encode() for name, text in _units().items()},
    }
    for number, code in enumerate(_with_dependencies(modules, _MODULES, {}).values()):
        files[f"modules/{number:02}.ko"] = code
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o644 if "/" in name else 0o755)
    archive = folder.with_suffix(".cpio")
    pack = f"{busybox} find . | {busybox} cpio -o -H newc > {archive}"
    subprocess.run(pack, shell=True, cwd=folder, check=True, capture_output=True)
    return archive
