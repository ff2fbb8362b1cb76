"""Sums hidden variables out. An engine sees only arrays and integer ids."""
