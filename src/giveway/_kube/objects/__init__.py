"""These structs hold the fields of Kubernetes objects that Giveway reads.

Other fields are dropped as an object is decoded, so a struct must never be written back whole.
A struct has its name in the API, with the prefix `Kube` where Giveway has a class of that name.
"""
