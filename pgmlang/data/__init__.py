"""Data files and frames: reading, matching to variables, resampling and writing."""
