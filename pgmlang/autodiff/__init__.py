"""Derivatives of expressions, by a tape of array operations that is built once and never compiled."""
