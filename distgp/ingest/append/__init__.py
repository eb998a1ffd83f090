"""Add staged rows to a store as a further segment, for `shard --append`."""
