# Does transfer follow the similarity of computation trees, or that of motifs? Every node gets the same features, so
# structure is all that can transfer, and the encoder sums, because a mean cannot count neighbours.
shard:
  - {name: mutag, dataset: "tu:MUTAG", root: "${DISTGP_DATA:-../../data}"}
  - {name: nci1, dataset: "tu:NCI1", root: "${DISTGP_DATA:-../../data}"}
  - {name: proteins, dataset: "tu:PROTEINS", root: "${DISTGP_DATA:-../../data}"}
  - {name: enzymes, dataset: "tu:ENZYMES", root: "${DISTGP_DATA:-../../data}"}
  - {name: imdb-binary, dataset: "tu:IMDB-BINARY", root: "${DISTGP_DATA:-../../data}"}

experiment:
  name: tree-similarity
  pretrain: {encoder: gin, norm: batch, hidden: 32, inputs: constant, svd: 8, edge_features: false, steps: 100}
  # Prototypes on the frozen encoder, so that tuning hides no difference.
  tune: {steps: 0, quantise: false, normalise: false, mix: 0}
  tasks: 5
  test_items: 300
  roots: 300
