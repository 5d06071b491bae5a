"""This module runs the real kubectl against a test's control plane."""

import subprocess

from tests.drivers.kubernetes.harness.control_plane import BINARIES


def kubectl(plane, *words, text=None):
    """Return what it printed, with its errors."""
    options = [f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={plane.folder / 'kubectl'}"]
    return subprocess.run(
        [BINARIES / "kubectl", *options, *words],
        input=text,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
