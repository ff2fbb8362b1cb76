"""Graphs: what they say, how they score, and searches among them. Nodes are integers."""
