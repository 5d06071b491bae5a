"""The live loop that drivers share."""
