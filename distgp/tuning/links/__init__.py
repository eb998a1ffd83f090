"""`tune --links`: recommend new links from a store's own edges.

index.py     which nodes are alike, and from that each source's candidates and their features
ranker.py    the small network that scores a candidate, learned from edges that the index was not shown
tuner.py     both together, as saved prompts use them
trial.py     hides edges to learn from, and others to score on
runner.py    one run
"""
