"""The standard library: one template a file, shipped as package data."""
