"""The lifecycle layer moves jobs between phases, and makes the decisions that say so."""
