"""The nouns that every other part shares."""
