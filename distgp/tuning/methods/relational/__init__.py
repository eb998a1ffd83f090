"""The default tuner and its yardsticks on typed and timed graphs."""
