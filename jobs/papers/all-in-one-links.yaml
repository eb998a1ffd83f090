# All in One's link prediction on the Facebook page graph. A fifth of the edges leave the graph before pretraining.
# A task trains on 100 of them and 100 non-edges; 200 others are each ranked among 100 non-edges.
shard:
  edges: ${DISTGP_DATA:-../../data}/csv/facebook/facebook_edges.csv
  nodes: ${DISTGP_DATA:-../../data}/csv/facebook/facebook_target.csv
  features: ${DISTGP_DATA:-../../data}/csv/facebook/facebook.json
  label: page_type
  hold_out: 0.2

pretrain: {method: graphcl, preset: paper}

tune: {target: link, shots: 100, tasks: 2, test_items: 20200}

sweep:
  method:
    supervised: {tune.method: supervised}
    finetune: {tune.method: finetune}
    all-in-one: {tune.method: all-in-one}
    all-in-one-mean: {tune.method: all-in-one, tune.readout: mean} # pools the whole subgraph, as the paper does
    head-free: {tune.method: all-in-one, tune.answer: match, tune.readout: product}
    linear: {tune.method: linear}
    linear-untrained: {tune.method: linear, pretrain.steps: 0}
    auto: {tune.method: auto}
