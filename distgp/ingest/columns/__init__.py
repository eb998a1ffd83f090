"""What the columns of users' tables mean, and how they become features and labels."""
