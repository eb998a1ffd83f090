# AD-GCL-OPT and NAD-OPT, beside the supervised GIN. Each λ and each ratio is a Ray task of its own.
# Sized for a laptop: the paper's protocol has 150 epochs.
shard:
  - {name: MUTAG, dataset: "tu:MUTAG", root: "${DISTGP_DATA:-../../data}"}

experiment:
  name: unsupervised
  variants: [fix, opt, nad-opt]
  pretrain: {preset: paper, inputs: constant, edge_features: false, epochs: 20}
  every: 10
  seeds: 1
  kernel: false
  supervised: {steps: 100, batch_size: 32, lr: 0.003}
