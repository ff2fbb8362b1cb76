"""Puts a question to an approximate method, and says how far to trust the answer."""
