# GraphPrompt on the citation graphs: 3 training and 3 validation nodes a class, tested on all other nodes.
# Sized for a laptop: the paper makes 200 passes over the nodes; remove `steps` for that.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}
pretrain: {method: graphprompt, preset: paper, steps: 100}
tune: {method: graphprompt, preset: paper, shots: 3, validation_shots: 3, tasks: 100}

sweep:
  shard.dataset: ["planetoid:Cora", "planetoid:CiteSeer", "planetoid:PubMed"]
  tune.prompt: [vector, none]
