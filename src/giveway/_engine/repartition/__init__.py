"""These modules decide when cards get a new MIG layout, and take each change through its steps."""
