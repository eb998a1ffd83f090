"""Prompt tuning, meta-learning and prediction."""
