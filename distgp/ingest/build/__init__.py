"""From staged slices to a store: partition the nodes, shuffle the rows, and write the parts."""
