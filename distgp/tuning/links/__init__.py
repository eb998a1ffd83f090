"""`tune --links`: recommend new links from a store's own edges.

index.py     finds similar nodes, and from those each source's candidate links and their features
recency.py   adds features for recent activity to the index of a timed store
tuner.py     trains a small network to score the candidates, and tests it on hidden edges
"""
