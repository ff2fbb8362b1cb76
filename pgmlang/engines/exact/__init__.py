"""Plans and runs the contraction of a factor graph."""
