# GraphPrompt on PROTEINS: 100 five-shot graph tasks. PyG downloads the data unless `root` already holds it.
workers: 2

shard:
  dataset: tu:PROTEINS
  root: ${DISTGP_DATA:-../data}
  parts: 2

pretrain:
  method: graphprompt

tune:
  method: graphprompt
  shots: 5
  tasks: 100

predict: {}
