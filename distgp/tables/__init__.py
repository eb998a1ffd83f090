"""The reader of users' tables, for every verb."""
