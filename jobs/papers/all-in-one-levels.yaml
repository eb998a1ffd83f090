# All in One's main tables: binary 100-shot tasks on nodes, edges and subgraphs, against supervised training and
# fine-tuning. For multi-class tasks add --set tune.ways=null. Any dataset with node classes fits, such as reddit.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

tune: {shots: 100, tasks: 5, ways: 2, edge_rule: same, test_items: 5000}

sweep:
  shard.dataset: ["planetoid:Cora", "planetoid:CiteSeer", "planetoid:PubMed", "amazon:Computers"]
  pretrain.method: [graphcl, simgrace]
  tune.level: [node, edge, graph]
  method:
    supervised: {tune.method: supervised}
    finetune: {tune.method: finetune}
    all-in-one: {tune.method: all-in-one}
    head-free: {tune.method: all-in-one, tune.answer: match}
