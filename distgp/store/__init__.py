"""What distgp saves, the host cache, and the two seams through which a graph is read."""
