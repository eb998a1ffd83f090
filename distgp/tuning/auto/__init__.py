"""The default tuner. Each view of the items fits a few simple experts, and the task's labels weigh them out of sample.

tuner.py          fits tasks and predicts
learner.py        divides tasks into batches, fits their experts, and weighs those of regressions
classes.py        weighs the experts of classifications, refines them on unlabelled items, and calibrates them
rankings.py       fits a task with only positives
mixture.py        holds a batch's weighted experts, and turns them into prompts
prompt.py         defines what a prompt holds, and scores and explains items with it
importance.py     says which of the user's columns a task relies on
view.py           defines views, experts and folds
linear.py, screened.py, trees.py, forest.py and kernel.py hold the views of the vectors in `representation`
discriminant.py   holds one of the linear experts
names.py          holds the view of the names of a task's classes
labels.py         holds the views that propagate a task's own labels
network.py        holds the view that trains a graph neural network for a task with many labels
earlier.py        learns from a team's earlier tasks, and makes views of them
adapting.py       adapts the views' priors to those earlier tasks
version1.py       predicts with the prompts of the first release
"""
