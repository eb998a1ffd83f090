"""The graph on disk and in the host cache, and the interfaces through which it is read."""
