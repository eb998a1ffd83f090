"""Stage linked tables, or PyG's `HeteroData`, as the slices of a typed graph."""
