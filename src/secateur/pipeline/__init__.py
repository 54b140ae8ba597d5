"""From a config to a result: the order of the stages, and the loops around them."""
