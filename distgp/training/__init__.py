"""The training loop, collectives, checkpoints and saved models."""
