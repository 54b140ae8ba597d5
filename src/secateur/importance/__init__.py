"""Calibration statistics, and the pruning order of each group's units."""
