# How quickly the prompt learns, against fine-tuning the whole encoder.
# Sized for a laptop: the paper has 5 tasks a row.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

tune: {shots: 100, tasks: 2, test_items: 1000}

sweep:
  tune.method: [all-in-one, finetune]
  tune.steps: [1, 5, 20, 50]
