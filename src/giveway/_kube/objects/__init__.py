"""These structs hold the fields of Kubernetes objects that Giveway reads."""
