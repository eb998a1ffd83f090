"""What is done around any tuner: scoring, cross-validation, calibration, and the guard against leaks."""
