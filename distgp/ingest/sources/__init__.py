"""Stage each sort of input as slices of nodes and edges."""
