# What `make run` runs: 100 five-shot node tasks on Cora. PyG downloads the data unless `root` already holds it.
workers: 2

shard:
  dataset: planetoid:Cora
  root: ${DISTGP_DATA:-../data}
  parts: 2

pretrain: {}

tune:
  shots: 5
  tasks: 100

predict: {}
