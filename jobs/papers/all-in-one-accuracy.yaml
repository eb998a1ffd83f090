# All in One's multi-class results (its Tables 8 and 9): 100 labels a class, 5 tasks, scored on all other items.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

tune: {method: all-in-one, shots: 100, tasks: 5}

sweep:
  data:
    Cora: {}
    CiteSeer: {shard.dataset: "planetoid:CiteSeer"}
    PROTEINS_full: {shard.dataset: "tu:PROTEINS_full"}
    ENZYMES: {shard.dataset: "tu:ENZYMES", tune.shots: 50}
  settings:
    defaults: {}
    paper: {pretrain.preset: paper, tune.preset: paper}
