"""The default tuner. Each view of the items fits a few simple experts, and the task's labels weigh them out of sample.

tuner.py          fits tasks and predicts
learner.py        weighs one task's experts, refines them on unlabelled items, and calibrates them
prompt.py         defines what a prompt holds, and scores and explains items with it
view.py           defines views, experts and folds
linear.py, screened.py, trees.py and forest.py hold the views of the vectors in `representation`
labels.py         holds the views that propagate a task's own labels
earlier.py        learns from a team's earlier tasks, and makes views of them
version1.py       predicts with the prompts of the first release
"""
