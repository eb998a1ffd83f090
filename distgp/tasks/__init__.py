"""Tasks and their items: reading and drawing labels, hiding what a task must not see, and scoring predictions."""
