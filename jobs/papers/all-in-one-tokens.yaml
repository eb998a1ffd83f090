# All in One against the number of tokens, added as by default, and linked under the paper's settings.
# Sized for a laptop: the paper has 5 tasks a row.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

tune: {method: all-in-one, shots: 100, tasks: 2, test_items: 1000}

sweep:
  tokens:
    added: {}
    linked: {pretrain.preset: paper, tune.preset: paper}
  tune.tokens: [1, 5, 10, 20]
