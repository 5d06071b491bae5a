"""Reading a Kubernetes cluster, and translating its objects into the model."""
