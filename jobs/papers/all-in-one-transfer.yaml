# All in One's transfer across levels and across domains. The encoder is pretrained on the source alone. Equal SVD
# width does not align two datasets, so an untrained encoder is the control.
# Sized for a laptop: the paper has 5 tasks a row.
shard:
  - {name: amazon, dataset: "amazon:Photo", root: "${DISTGP_DATA:-../../data}"}
  - {name: pubmed, dataset: "planetoid:PubMed", root: "${DISTGP_DATA:-../../data}"}
  - {name: cora, dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl, svd: 100, stores: [amazon]}

experiment: {name: prompt-transfer, source: amazon, target: amazon, shots: 100, tasks: 2}

sweep:
  transfer:
    graph-to-edge: {experiment.source_level: graph, experiment.target_level: edge}
    node-to-edge: {experiment.target_level: edge}
    amazon-to-cora: {experiment.target: cora}
    pubmed-to-cora: {pretrain.stores: [pubmed], experiment.source: pubmed, experiment.target: cora}
  encoder:
    pretrained: {}
    untrained: {pretrain.steps: 0}
