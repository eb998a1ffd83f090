# GFT's few-shot protocol: fine-tune on 5 items a class, then score 20 episodes of up to 5 ways and 3 shots.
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

experiment: {name: tree-episodes}

sweep:
  variant:
    pretrained: {}
    no-pretraining: {pretrain.steps: 0}
