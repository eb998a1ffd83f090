"""Each kind of input, turned into staged slices of nodes and edges."""
