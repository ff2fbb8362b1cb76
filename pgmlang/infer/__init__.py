"""Inference on arrays and integer ids. Nothing here knows a name, a statement or a terminal."""
