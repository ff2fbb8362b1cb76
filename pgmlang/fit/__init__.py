"""Learns a model's numbers from data."""
