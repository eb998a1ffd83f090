# GraphPrompt on Cora: 100 five-shot node tasks. PyG downloads the data unless `root` already holds it.
workers: 2

shard:
  dataset: planetoid:Cora
  root: ${DISTGP_DATA:-../data}
  parts: 2

pretrain:
  method: graphprompt

tune:
  method: graphprompt
  shots: 5
  tasks: 100

predict: {}
