# 200 five-shot graph tasks on PROTEINS. PyG downloads the data unless `root` already holds it.
workers: 2

shard:
  dataset: tu:PROTEINS
  root: ${DISTGP_DATA:-../data}
  parts: 2

pretrain: {}

tune:
  shots: 5
  tasks: 200

predict: {}
