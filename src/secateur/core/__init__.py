"""Errors, batches, metrics and atomic files."""
