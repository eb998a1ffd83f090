"""`shard --append`: add staged rows to a store as a further segment."""
