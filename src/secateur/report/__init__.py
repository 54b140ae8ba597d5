"""Reports of a run: as records, terminal tables and HTML."""
