"""Per-node arrays that follow from a graph's features. Each can be stored whole, or computed for a few nodes."""
