# AD-GCL's transfer protocol: pretrain on three sets of molecules, and fine-tune on two others, split by scaffold.
# Sized for a laptop: the paper pretrains on ZINC, with hidden 300, batch_size 256 and epochs 100.
shard:
  - {name: ESOL, dataset: "moleculenet:ESOL", root: "${DISTGP_DATA:-../../data}"}
  - {name: FreeSolv, dataset: "moleculenet:FreeSolv", root: "${DISTGP_DATA:-../../data}"}
  - {name: Lipo, dataset: "moleculenet:Lipo", root: "${DISTGP_DATA:-../../data}"}
  - {name: BBBP, dataset: "moleculenet:BBBP", root: "${DISTGP_DATA:-../../data}"}
  - {name: BACE, dataset: "moleculenet:BACE", root: "${DISTGP_DATA:-../../data}"}

pretrain:
  stores: [ESOL, FreeSolv, Lipo]
  weights: [2, 1, 7]
  method: adgcl
  preset: paper
  steps: 300

experiment:
  name: transfer
  stores: [BBBP, BACE]
  seeds: 2
  tune: {steps: 200, batch_size: 32, check_every: 25, pooling: mean}
