"""Distributed graph pretraining and prompt tuning."""
