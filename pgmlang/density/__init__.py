"""The log density of a model's numbers given data, with all that is hidden summed out."""
