# Every stage on two Ray workers. The graph is generated, so nothing is downloaded.
workers: 2

shard:
  dataset: synthetic:small
  parts: 2

pretrain: {}

tune:
  shots: 5
  tasks: 100

predict: {}

embed: {}
