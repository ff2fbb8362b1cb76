"""Puts a model and its data to the structure learners, and names what they find."""
