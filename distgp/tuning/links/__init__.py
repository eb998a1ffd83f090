"""`tune --links`: recommend new links from a store's own edges.

index.py     which nodes are alike, and from that each source's candidates and their features
ranker.py    the small network that scores a candidate, learned from edges that the index was not shown
recency.py   what the order of a timed store's links adds to the index
tuner.py     the task and its tuner, which hides some edges to learn from and others to score on
"""
