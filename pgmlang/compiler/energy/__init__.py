"""Lowers energy models for learning and for use on data, and chooses their methods."""
