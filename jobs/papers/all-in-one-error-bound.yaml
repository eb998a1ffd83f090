# How closely a prompt imitates dropping nodes, dropping edges or masking features (All in One's Table 6).
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl, inputs: scaled} # a plain GCN, whose output depends on the edges that are dropped

experiment: {name: error-bound}

sweep:
  prompts:
    one-per-graph: {}
    one-per-graph-linked: {experiment.insert: link}
    one-for-all: {experiment.shared: true}
