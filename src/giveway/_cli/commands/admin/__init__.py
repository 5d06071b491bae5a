"""These commands run a scheduler, and look after its GPUs and its costs."""
