"""The views of `auto`: one file for each kind of view, and one for the views of each level."""
