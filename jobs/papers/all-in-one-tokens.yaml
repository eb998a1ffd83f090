# All in One against the number of tokens, in both inserting modes.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

tune: {method: all-in-one, shots: 100, tasks: 5}

sweep:
  tune.insert: [link, add]
  tune.tokens: [1, 2, 5, 10, 15, 20]
