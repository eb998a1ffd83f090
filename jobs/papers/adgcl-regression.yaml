# AD-GCL's unsupervised protocol with ridge regression, on atom and bond features.
# Sized for a laptop: leave out steps for the preset's 150 epochs.
shard:
  - {name: ESOL, dataset: "moleculenet:ESOL", root: "${DISTGP_DATA:-../../data}"}
  - {name: FreeSolv, dataset: "moleculenet:FreeSolv", root: "${DISTGP_DATA:-../../data}"}
  - {name: Lipo, dataset: "moleculenet:Lipo", root: "${DISTGP_DATA:-../../data}"}

experiment:
  name: unsupervised
  variants: [fix, nad-fix]
  pretrain: {preset: paper, steps: 150}
  seeds: 1
