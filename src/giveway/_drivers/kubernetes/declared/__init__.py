"""This package adds the Team and Reservation objects to the policy, and writes their status."""
