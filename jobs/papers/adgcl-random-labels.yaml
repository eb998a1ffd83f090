# AD-GCL's second diagnostic: contrast joined with true or random labels, then probed on the true ones.
shard:
  - {name: BACE, dataset: "moleculenet:BACE", root: "${DISTGP_DATA:-../../data}"}

experiment:
  name: random-labels
  variants: [infomax]
  pretrain: {preset: paper, steps: 400}
  seeds: 1
