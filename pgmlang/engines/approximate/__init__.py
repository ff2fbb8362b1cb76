"""Inference for models too wide for the exact engine: bounds, variational methods and samplers."""
