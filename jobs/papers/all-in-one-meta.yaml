# MAML on Cora. `meta` prints its start against a random one, on tasks and items that it never trained on.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {preset: walks}

meta: {steps: 100, episodes: 4}

tune: {shots: 5, tasks: 20, ways: 2}
