"""Numerical building blocks that know nothing of models or tasks."""
