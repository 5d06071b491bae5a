"""This module builds the project's Dockerfile with buildah, which needs no daemon and no registry.

The base that the Dockerfile names is replaced by Debian with its Python, made by debootstrap.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

PROGRAMS = ("apt-get", "debootstrap", "buildah")
REPOSITORY, TAG = "test.invalid/giveway", "built"
_AS_IN_PYTHONS_IMAGE = "python3-venv,python-is-python3,ca-certificates,netbase,tzdata"
# Both tools mount things, and buildah has a cache under /var/lib.
_PRIVATELY = [
    *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'mount -t tmpfs tmpfs /var/lib && mount -t tmpfs tmpfs /run && exec "$@"', "-"),
]


def _output(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def _base(folder):
    """Return the folder that GIVEWAY_TEST_BASE names, or a new one, with a root file system."""
    root = Path(os.environ.get("GIVEWAY_TEST_BASE") or folder / "base")
    if not (root / "usr/bin/python").is_symlink():
        fields = "--format=$(RELEASE) $(REPO_URI)"
        sources = _output("apt-get", "indextargets", fields, "Label: Debian").splitlines()
        assert sources, "apt knows no source of Debian's packages. Run apt-get update"
        suite, mirror = min(sources).split()
        options = ["--variant=minbase", f"--include={_AS_IN_PYTHONS_IMAGE}"]
        _output(*_PRIVATELY, "debootstrap", *options, suite, root, mirror)
    return root


def _pip_as_here(folder):
    """Return the mounts that give the build this machine's index. They are not in the image."""
    listed = _output(sys.executable, "-m", "pip", "config", "list")
    found = re.findall(r"^\S+\.(index-url|cert|proxy|trusted-host)=(.*)$", listed, re.MULTILINE)
    settings = {key: ast.literal_eval(value) for key, value in found}
    lines = (f"{key} = {value}" for key, value in settings.items())
    (folder / "pip.conf").write_text("\n".join(["[global]", *lines]))
    mounts = [f"--volume={folder / 'pip.conf'}:/etc/pip.conf:ro"]
    if authorities := settings.get("cert"):
        mounts.append(f"--volume={authorities}:{authorities}:ro")
    return mounts


def build(folder, archive):
    """Write the image to a file that containerd can import."""

    def buildah(*words):
        storage = [f"--root={folder / 'storage'}", f"--runroot={folder / 'run'}"]
        command = [*_PRIVATELY, "buildah", *storage, "--storage-driver=overlay", *words]
        return _output(*command, env=os.environ | {"TMPDIR": str(folder)}).strip()

    [base] = set(re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    container = buildah("from", "scratch")
    buildah("add", container, _base(folder), "/")
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
    buildah("commit", "--rm", container, base)
    name = f"{REPOSITORY}:{TAG}"
    options = ["--pull-never", "--isolation=chroot", "--format=docker", f"--tag={name}"]
    buildah("build", *options, *_pip_as_here(folder), ROOT)
    buildah("push", name, f"docker-archive:{archive}:{name}")
