"""Label tables, splits, episodes and metrics."""
