# How quickly the prompt learns, against fine-tuning the whole encoder.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

tune: {shots: 100, tasks: 5}

sweep:
  tune.method: [all-in-one, finetune]
  tune.steps: [1, 2, 5, 10, 20, 50]
