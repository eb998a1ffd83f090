"""The only code that imports Ray: start-up, task fan-out, groups of workers and shard actors."""
