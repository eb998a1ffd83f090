# All in One's regression: 100 labelled ratings or molecules a task, with MAE and MSE in the label's own unit.
# The ratings that tasks train and test on are held out of the graph. Molecules need the `molecules` extra.
shard:
  - name: movielens
    edges: ${DISTGP_DATA:-../../data}/movielens/raw/ml-latest-small/ratings.csv
    nodes: ${DISTGP_DATA:-../../data}/movielens/raw/ml-latest-small/movies.csv
    kinds: [user, movie]
    hold_out: 0.1
  - name: qm9
    graphs: ${DISTGP_DATA:-../../data}/qm9_subset/qm9_subset.csv
  - name: esol
    dataset: moleculenet:ESOL
    root: ${DISTGP_DATA:-../../data}

pretrain: {method: graphcl}

tune: {shots: 100, tasks: 3, test_items: 2000}

sweep:
  data:
    movielens: {pretrain.stores: [movielens], tune.store: movielens}
    qm9-gap: {pretrain.stores: [qm9], tune.store: qm9, tune.target: gap}
    qm9-cv: {pretrain.stores: [qm9], tune.store: qm9, tune.target: cv}
    esol: {pretrain.stores: [esol], tune.store: esol}
  method:
    supervised: {tune.method: supervised}
    finetune: {tune.method: finetune}
    all-in-one: {tune.method: all-in-one}
    head-free: {tune.method: all-in-one, tune.answer: match}
    linear: {tune.method: linear}
    auto: {tune.method: auto}
