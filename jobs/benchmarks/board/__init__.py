"""The parts of leaderboard.py."""
