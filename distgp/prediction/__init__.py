"""Answers from saved models and prompts: predictions, top lists, embeddings, and what to label next."""
