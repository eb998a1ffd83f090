# GFT without each of its parts, and with other vocabularies, pretrained on three stores and tuned on two of them.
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

pretrain:
  method: gft
  stores: [cora, wn18rr, bbbp]
  keep: last # the label-free choice would keep step 2, which leaves nothing to compare

tune: {method: gft, shots: 5, tasks: 3, test_items: 500}

sweep:
  variant:
    full: {}
    no-feature-loss: {pretrain.feature_weight: 0}
    no-semantic-loss: {pretrain.semantic_weight: 0}
    no-topology-loss: {pretrain.link_share: 0}
    no-orthogonality: {pretrain.ortho_weight: 0}
    no-prototypes: {tune.prototype_weight: 0, tune.mix: 1}
    no-linear: {tune.linear_weight: 0, tune.mix: 0}
    no-quantiser: {pretrain.quantise: false, tune.quantise: false}
    no-pretraining: {pretrain.steps: 0}
    32-codes: {pretrain.codes: 32}
    512-codes: {pretrain.codes: 512}
    ema: {pretrain.codebook_rule: ema}
    ortho-only: {pretrain.codebook_rule: ortho_only}
    no-resets: {pretrain.reset_after: 0}
  task:
    cora: {tune.store: cora}
    wn18rr: {tune.store: wn18rr, tune.ways: 9} # of 11 relations; the rarest have too few held-out edges
