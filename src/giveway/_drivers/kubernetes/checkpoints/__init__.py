"""These modules receive pods' reports of their checkpoints."""
