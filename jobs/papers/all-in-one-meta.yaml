# MAML on Cora. `meta` prints its start against a random one, on tasks and items that it never trained on.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

meta: {}

tune: {shots: 5, tasks: 20}
