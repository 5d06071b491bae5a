"""A backend is what the commands call to reach a scheduler, wherever it runs."""
