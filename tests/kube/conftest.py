from tests.drivers.kubernetes.conftest import cluster, plane, programs

__all__ = ["cluster", "plane", "programs"]
