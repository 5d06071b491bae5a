"""Finding waste in a fleet as it is. It only reads."""
