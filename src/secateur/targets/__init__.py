"""The runtimes in which budgets are measured and scores are verified."""
