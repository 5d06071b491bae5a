"""These modules are about the teams and reservations that are declared outside the policy file."""
