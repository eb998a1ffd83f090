"""The default tuner. Each view of the items fits a few simple experts, and the task's labels weigh them out of sample.

tuner.py          fits tasks and predicts
learner.py        weighs one task's experts, refines them on unlabelled items, and calibrates them
ranking.py        does the same for a task of positives alone
prompt.py         says what a prompt holds, how it scores items, and why
view.py           defines views, experts and folds
linear.py, screened.py, trees.py, forest.py      are the views of the vectors in `representation`
labels.py, nearby.py                             are the views that propagate a task's own labels
earlier_tasks.py, earlier_views.py               learn from a team's earlier tasks, and make views of them
version1.py       predicts with the prompts of the first release
"""
