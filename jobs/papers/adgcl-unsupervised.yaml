# AD-GCL's unsupervised protocol: FIX beside NAD-FIX, the untrained encoder and the floor, over three seeds.
# As in the authors' code, the encoder sees structure alone. The paper trains for 150 epochs on every set.
shard:
  - {name: MUTAG, dataset: "tu:MUTAG", root: "${DISTGP_DATA:-../../data}"}
  - {name: PROTEINS, dataset: "tu:PROTEINS", root: "${DISTGP_DATA:-../../data}"}
  - {name: IMDB-BINARY, dataset: "tu:IMDB-BINARY", root: "${DISTGP_DATA:-../../data}"}

experiment:
  name: unsupervised
  variants: [fix, nad-fix]
  pretrain: &paper {preset: paper, inputs: constant, edge_features: false}

sweep:
  epochs:
    "150": {experiment.stores: [MUTAG]}
    "15": {experiment.stores: [PROTEINS], experiment.pretrain: {<<: *paper, epochs: 15}}
    "10": {experiment.stores: [IMDB-BINARY], experiment.pretrain: {<<: *paper, epochs: 10}}
