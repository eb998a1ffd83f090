# Reddit (232,965 posts, 23 million edges, 602 features): 100 five-shot tasks over its 41 communities.
# Every file in deploy/ runs this job. PyG downloads the data unless `root` already holds it.
# `--set shard.dataset=synthetic:reddit` takes a generated graph of the same size instead.
shard:
  dataset: reddit2
  root: ${DISTGP_DATA:-~/.cache/distgp-datasets}
  parts: 16
  dtype: float16
  memory: 2GB

pretrain:
  steps: 2000

tune:
  shots: 5
  tasks: 100

predict: {}
