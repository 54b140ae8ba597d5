"""The dependency graph of tensor slices that must be pruned together, and their structural removal."""
