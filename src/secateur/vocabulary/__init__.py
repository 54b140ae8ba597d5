"""Smaller vocabularies: which tokens to keep, the tokenizer for them, and inputs in their ids."""
