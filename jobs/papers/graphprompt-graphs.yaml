# GraphPrompt's graph classification: 100 tasks of 5 training and 5 validation graphs a class, tested on the rest.
# Sized for a laptop: the paper makes 200 passes over the nodes; remove `steps` for that.
shard: {dataset: "tu:PROTEINS", root: "${DISTGP_DATA:-../../data}"}
pretrain: {method: graphprompt, preset: paper, steps: 100}
tune: {method: graphprompt, preset: paper, shots: 5, validation_shots: 5, tasks: 100}

sweep:
  shard.dataset: ["tu:PROTEINS", "tu:ENZYMES", "tu:COX2", "tu:BZR"]
  tune.prompt: [vector, none]
