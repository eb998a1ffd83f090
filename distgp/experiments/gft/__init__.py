"""GFT's few-shot protocol and its diagnostic."""
