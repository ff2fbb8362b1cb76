"""Puts a question to the engines, and makes its answer."""
