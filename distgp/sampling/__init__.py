"""Access to a stored graph, and the batches drawn from it."""
