# All in One's ablations, on binary 100-shot tasks under the paper's settings. Tuning takes those from the start, and is
# scored on the items that meta did not read; without a start it is scored on all, so compare each row with its floor.
# Sized for a laptop: the paper also has edge and graph tasks (add tune.level to the sweep), and 5 tasks a row.
shard: {dataset: "planetoid:Cora", root: "${DISTGP_DATA:-../../data}"}

pretrain: {method: graphcl, preset: paper}

meta: {preset: paper, steps: 10, episodes: 4, test_episodes: 4}

tune: {method: all-in-one, shots: 100, tasks: 2, ways: 2, test_items: 1000}

sweep:
  variant:
    full: {}
    no-meta: {meta: null, tune.preset: paper}
    no-head: {meta.answer: match}
    no-structure: {meta.structure: none}
    learnable-structure: {meta.structure: learnable}
    no-cross-edges: {meta.insert_threshold: 1}
    added: {meta.insert: add}
