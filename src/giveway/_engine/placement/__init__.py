"""The placement layer finds the nodes and devices on which a job fits, preempting nobody."""
