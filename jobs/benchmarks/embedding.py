"""Embedding texts as `shard` does, against a plain `SentenceTransformer.encode` with the same model."""

from pathlib import Path

import harness
import pandas as pd

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    options = harness.arguments(__doc__)
    if options.only not in "Embedding texts":
        return
    from distgp.text import embed_texts, load_network

    network = load_network(MODEL, None, "cpu")
    data = Path(options.data)
    cases = {
        "page names": pd.read_csv(data / "csv/facebook/facebook_target.csv").page_name.unique()[:1024],
        "first paragraphs": pd.read_csv(data / "text/wikispeedia/articles.csv.gz").text.unique()[:192],
    }
    for name, distinct in cases.items():
        texts = list(distinct[: harness.sized(None, 8)])
        cosine = (embed_texts(network, texts)[0] * network.encode(texts)).sum(1).min()
        rates = {
            "distgp": harness.timed(lambda texts=texts: len(embed_texts(network, texts)[0])),
            "SentenceTransformer.encode": harness.timed(lambda texts=texts: len(network.encode(texts))),
        }
        title = f"Embedding texts: {name}, at a cosine of at least {cosine:.4f}"
        harness.compare(title, "texts/s", rates, options.rounds, warm=False)


if __name__ == "__main__":
    main()
