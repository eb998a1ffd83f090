"""Tables, PyG datasets, text, molecules and generated graphs, on their way into a store."""
