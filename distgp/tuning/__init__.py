"""Prompt tuning and meta-learning: the runners, the saved prompts, and the tuners in methods/, auto/ and links/."""
