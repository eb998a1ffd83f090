# All in One's main tables: binary 100-shot tasks on nodes, edges and subgraphs, against supervised training and
# fine-tuning. For multi-class tasks add --set tune.ways=null. Any dataset with node classes fits, such as reddit.
# Sized for a laptop: the paper also has PubMed and Amazon, SimGRACE, and 5 tasks a row.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

tune: {shots: 100, tasks: 2, ways: 2, edge_rule: same, test_items: 1000}

sweep:
  shard.dataset: ["planetoid:Cora", "planetoid:CiteSeer"]
  tune.level: [node, edge, graph]
  method:
    supervised: {tune.method: supervised}
    finetune: {tune.method: finetune}
    all-in-one: {tune.method: all-in-one}
    head-free: {tune.method: all-in-one, tune.answer: match}
