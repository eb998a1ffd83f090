# GraphPrompt on PROTEINS: 100 five-shot graph tasks. PyG downloads the data unless `root` already holds it.
workers: 2

shard:
  dataset: tu:PROTEINS
  root: ${DISTGP_DATA:-../data}
  parts: 2

pretrain:
  method: graphprompt
  preset: paper     # its GIN; under the default GCN, a graph's summed embedding says little about its class
  steps: 100
  batch_size: 256

tune:
  method: graphprompt
  shots: 5
  tasks: 100

predict: {}
