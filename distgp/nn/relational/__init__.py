"""Inputs and an encoder for typed and timed graphs."""
