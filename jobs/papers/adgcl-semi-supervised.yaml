# AD-GCL's semi-supervised protocol: pretrain on all graphs, then fine-tune with 10% of each fold's labels.
# Sized for a laptop: the preset alone trains for 150 epochs.
shard:
  - {name: PROTEINS, dataset: "tu:PROTEINS", root: "${DISTGP_DATA:-../../data}"}

pretrain:
  method: adgcl
  preset: paper
  inputs: scaled
  epochs: 10

experiment:
  name: semi-supervised
  share: 0.1
  seeds: 1
  tune: {steps: 60, batch_size: 32}
