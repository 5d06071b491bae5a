"""These modules publish what the scheduler knows, for users and commands."""
