# AD-GCL's first diagnostic: the larger λ is, the fewer edges the augmenter drops.
shard:
  - {name: MUTAG, dataset: "tu:MUTAG", root: "${DISTGP_DATA:-../../data}"}

experiment:
  name: drop-ratio
  pretrain: {preset: paper, inputs: constant, edge_features: false, epochs: 20}
  seeds: 1
