"""Every scheduling rule. Events go in and decisions come out: no I/O, clock or randomness."""
