"""The cluster layer keeps account of the nodes, and of what is free on each."""
