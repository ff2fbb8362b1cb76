"""Fits the free numbers of a model to rows. Like `infer`, it sees arrays and no names."""
