"""Scoring models, and confidence bounds on the scores."""
