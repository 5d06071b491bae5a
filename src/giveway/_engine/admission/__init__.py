"""The admission layer decides whose turn it is, and what that job can do now."""
