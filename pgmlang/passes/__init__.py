"""Rewrites the IR: completes, tabulates, decomposes and unrolls a model."""
