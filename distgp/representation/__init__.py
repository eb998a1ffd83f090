"""Vectors that describe items and need no label. Every tuner reads them through `rows(items)`."""
