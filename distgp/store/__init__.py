"""The Parquet store, the host cache, and outputs that appear whole or not at all."""
