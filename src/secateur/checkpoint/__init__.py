"""Saving and loading pruned models."""
