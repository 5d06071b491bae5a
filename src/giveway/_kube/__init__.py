"""This package is Giveway's Kubernetes library, which the driver, audits and histories share.

Its layers, from the bottom:

- `objects` has the structs of the Kubernetes API.
- `client` connects to an API server, and caches its objects.
- `translate` turns pods and nodes into Giveway's model.
- `stored` defines what Giveway itself keeps in a cluster.
"""
