"""Encoders and the other neural building blocks."""
