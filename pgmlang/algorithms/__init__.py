"""Optimisers. They see a function of a vector, and no model."""
