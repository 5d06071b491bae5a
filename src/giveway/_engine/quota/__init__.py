"""The quota layer keeps account of what each team uses, against its guarantee and limits."""
