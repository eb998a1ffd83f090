"""Data-parallel pretraining without labels."""
