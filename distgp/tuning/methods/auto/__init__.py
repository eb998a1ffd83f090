"""The default tuner. Each view of the items fits a few simple experts, and the task's labels weigh them out of sample.

tuner.py      fits tasks and predicts
learner.py    one task: weighs its experts, refines them on unlabelled items, and calibrates
ranking.py    the same for a task of positives alone
prompt.py     what a prompt holds, and how it scores items
folds.py      which labels are held out from which fit
stacking.py   the weights, from a prior and the held-out scores
views/        what the experts see; views/base.py says how to add one
history.py    what `meta` learns from earlier tasks
version1.py   predicts with the prompts of format version 1
"""
