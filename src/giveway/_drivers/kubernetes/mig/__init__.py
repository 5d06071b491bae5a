"""These modules change the MIG layouts of a cluster's nodes, through NVIDIA's mig-manager."""
