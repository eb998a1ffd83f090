"""Read users' tables, and decide what their cells mean. Every verb uses this one reader."""
