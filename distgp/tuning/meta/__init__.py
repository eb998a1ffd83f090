"""Learn a start for `tune --start`: by MAML, or from earlier tasks."""
