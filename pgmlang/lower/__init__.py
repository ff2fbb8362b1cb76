"""Turns the IR and data into the arrays that the engines run."""
