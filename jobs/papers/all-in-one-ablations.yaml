# All in One's ablations, on binary 100-shot tasks. Graphs are mean-pooled as in the paper, so the tokens count even
# without edges to the nodes. Tuning takes its settings from the start, and is scored on the items that meta did not
# read; without a start it is scored on all, so compare each row with its own floor.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl}

meta: {readout: mean, steps: 60, episodes: 4}

tune: {method: all-in-one, readout: mean, shots: 100, tasks: 5, ways: 2, edge_rule: same}

sweep:
  tune.level: [node, edge, graph]
  variant:
    full: {}
    no-meta: {meta: null}
    no-head: {meta.answer: match}
    no-structure: {meta.structure: none}
    learnable-structure: {meta.structure: learnable}
    no-cross-edges: {meta.insert_threshold: 1}
    added: {meta.insert: add}
