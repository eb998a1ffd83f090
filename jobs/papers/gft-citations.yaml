# GFT's protocol for Cora and PubMed: 20 labels a class.
# Sized for a laptop: the paper has 10 tasks, and the presets' own width and steps, which want a GPU.
# Planetoid has no text, so each store's features are projected by their own SVD.
shard:
  - {name: cora, dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}
  - {name: pubmed, dataset: "planetoid:PubMed", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: gft, preset: paper, svd: 100, hidden: 128, steps: 100}

tune: {method: gft, preset: paper, shots: 20, validation_shots: 50, tasks: 3, steps: 50, test_items: 2000}

sweep:
  task:
    cora: {tune.store: cora, tune.lr: 0.0005, tune.prototype_weight: 1, tune.linear_weight: 0.1, tune.mix: 0.1}
    pubmed: {tune.store: pubmed, tune.lr: 0.005, tune.prototype_weight: 0.1, tune.linear_weight: 1, tune.mix: 0.5}
  variant:
    pretrained: {}
    no-pretraining: {pretrain.steps: 0}
