"""Choosing the widths under a budget, one strategy per file."""
