# One GFT model from three text stores, tuned on nodes, relations, graphs and a store that it has not seen (facebook),
# beside the same network without pretraining.
# Run `python jobs/papers/gft_texts.py DATA` first.

shard:
  - name: cora
    edges: ${DISTGP_DATA:-../../data}/text/cora/graph.txt
    texts: ${DISTGP_DATA:-../../data}/text/cora/data.txt
    labels: ${DISTGP_DATA:-../../data}/text/cora/group.txt
    text_model: &text sentence-transformers/all-MiniLM-L6-v2
  - name: wn18rr
    edges: ${DISTGP_DATA:-../../data}/kg/WN18RR/raw/train.txt
    hold_out:
      - ${DISTGP_DATA:-../../data}/kg/WN18RR/raw/valid.txt
      - ${DISTGP_DATA:-../../data}/kg/WN18RR/raw/test.txt
    texts: ${DISTGP_DATA:-../../data}/gft/wn18rr.txt
    text_model: *text
  - name: bbbp
    edges: ${DISTGP_DATA:-../../data}/gft/bbbp-edges.csv
    nodes: ${DISTGP_DATA:-../../data}/gft/bbbp-nodes.csv
    graphs: ${DISTGP_DATA:-../../data}/gft/bbbp-graphs.csv
    text_model: *text
  - name: facebook
    edges: ${DISTGP_DATA:-../../data}/csv/facebook/facebook_edges.csv
    nodes: ${DISTGP_DATA:-../../data}/csv/facebook/facebook_target.csv
    text: page_name
    label: page_type
    text_model: *text

pretrain:
  method: gft
  stores: [cora, wn18rr, bbbp]
  keep: last # the label-free choice would keep step 2, which leaves nothing to compare

tune: {method: gft, shots: 5, tasks: 5, test_items: 1000}

sweep:
  seed: [0, 1]
  task:
    cora: {tune.store: cora}
    wn18rr: {tune.store: wn18rr, tune.ways: 9} # of 11 relations; the rarest have too few held-out edges
    bbbp: {tune.store: bbbp}
    facebook: {tune.store: facebook}
  variant:
    pretrained: {}
    no-pretraining: {pretrain.steps: 0}
