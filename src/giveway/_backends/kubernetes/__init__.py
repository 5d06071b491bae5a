"""The Kubernetes backend is the client of a Giveway that runs in a cluster.

It uses the API server alone, with the user's own rights, and needs no route to the scheduler.
"""

from giveway._backends.kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
