"""Loading models and data sets from hub names, files and factory functions."""
