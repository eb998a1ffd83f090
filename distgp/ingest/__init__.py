"""Turn tables, PyG datasets, text, molecules and generated graphs into a store, or append them to one."""
