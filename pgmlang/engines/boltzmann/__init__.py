"""Models of two-state units with dense pairwise weights, run by matrix products."""
