"""Turns syntax into the IR."""
