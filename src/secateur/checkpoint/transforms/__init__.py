"""The structural changes that a checkpoint records, each a `Transform`."""
