"""MACs, parameters and bytes as functions of the widths, and budgets on them."""
