"""All in One's studies of prompts."""
