# Every baseline pretrainer with every baseline tuner, on the same five-shot node tasks of Cora.
# supervised takes only the architecture from the model, so its rows differ by that alone.
shard:
  dataset: planetoid:Cora
  root: ${DISTGP_DATA:-../../data}

pretrain: {}

tune: {shots: 5, tasks: 5}

sweep:
  pretrain.method: [graphcl, simgrace, dgi, graphmae, edgepred]
  tune.method: [supervised, finetune, linear, gpf, gpf-plus, gppt]
