"""Job files, their plans and sweeps, and a run's state."""
