"""The only code that imports Ray: start-up, task fan-out, Ray Train and shard actors."""
