"""The distributions, a file for each."""
