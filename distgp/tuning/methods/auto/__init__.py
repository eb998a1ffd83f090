"""The default tuner."""
