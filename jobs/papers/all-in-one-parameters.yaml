# What a task learns, beside the encoder (All in One's Table 5, which fits 5 tokens on Cora's raw features).
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl, preset: paper, steps: 0}

experiment: {name: parameters, classes: 7}

sweep:
  features:
    svd: {}
    raw: {pretrain.svd: "off", experiment.tokens: 5}
