"""The structures that can be pruned, each a `Pruner`."""
