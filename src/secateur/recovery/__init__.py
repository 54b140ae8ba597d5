"""Accuracy recovery after pruning."""
