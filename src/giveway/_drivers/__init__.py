"""A driver feeds the engine from one kind of place, and carries its decisions out there."""
