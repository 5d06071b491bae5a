"""These tests show that a run that is preempted ends bit for bit as one that is left alone."""
