"""Locations, locks, and outputs that appear whole or not at all."""
