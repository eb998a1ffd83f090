"""From linked tables, or PyG's `HeteroData`, to the slices of a typed graph."""
