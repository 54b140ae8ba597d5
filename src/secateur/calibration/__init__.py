"""Reading, sampling and batching the data."""
