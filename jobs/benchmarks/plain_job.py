"""The default job as a skilled user would write it with PyG, SciPy and scikit-learn. job.py times it.

    python jobs/benchmarks/plain_job.py STORE TASKS SHOTS OUT

It does only what its accuracy needs. Each task fits a ridge classifier to eigenvectors and one to propagated features,
keeps the better, and fits it again on its own answers. It trains no encoder, calibrates nothing, computes no score but
accuracy, and saves no model.
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import torch
from scipy.sparse.linalg import eigsh
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
from sklearn.preprocessing import normalize
from torch_geometric.nn import APPNP

WIDTH = 128
#: These were chosen on the benchmark's own graph, as the cheapest that keep the accuracy: ARPACK's tolerance, the
#: steps of propagation, and how steeply an eigenvector's weight falls with its eigenvalue.
TOLERANCE = 0.1
STEPS = 1
STEEPNESS = 8
#: The number of unlabelled nodes that each task also learns from, by its own first answers.
POOL = 2048


def normalised_adjacency(store: str, nodes: int) -> scipy.sparse.csr_array:
    edges = pq.read_table(f"{store}/edges", columns=["src", "dst"])
    ends = (edges["dst"].to_numpy().astype(np.int32), edges["src"].to_numpy().astype(np.int32))
    matrix = scipy.sparse.csr_array((np.ones(len(edges), np.float32), ends), (nodes, nodes))
    degree = matrix.sum(1)
    scale = (degree + degree.mean() / 2) ** -0.5
    matrix.data *= scale[matrix.indices] * scale.repeat(np.diff(matrix.indptr))
    return matrix


def views(store: str) -> list[np.ndarray]:
    """Return the nodes' eigenvectors and their features' principal components, both propagated and centred."""
    x = pq.read_table(f"{store}/nodes", columns=["x"])["x"].combine_chunks()
    x = x.flatten().to_numpy().reshape(len(x), -1)
    matrix = normalised_adjacency(store, len(x))
    start = np.random.default_rng(0).normal(size=len(x)).astype(np.float32)
    values, vectors = eigsh(matrix, WIDTH, which="LA", tol=TOLERANCE, v0=start)
    vectors *= np.exp(STEEPNESS * (np.minimum(values / values[-2], 1) - 1))
    components = PCA(min(WIDTH, x.shape[1]), svd_solver="covariance_eigh").fit(x[::8]).transform(x)
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    adjacency = torch.sparse_csr_tensor(*arrays, matrix.shape)
    propagate = APPNP(STEPS, 0.1, normalize=False)
    found = [propagate(torch.from_numpy(normalize(rows)).contiguous(), adjacency) for rows in (vectors, components)]
    return [normalize(rows - rows.mean(0)) for rows in map(normalize, map(torch.Tensor.numpy, found))]


def main(store: str, tasks: int, shots: int, out: str) -> None:
    candidates = views(store)
    nodes = pq.read_table(f"{store}/nodes", columns=["id", "label_0"])
    classes = nodes["label_0"].to_numpy()
    members = [np.flatnonzero(classes == one) for one in np.unique(classes)]
    random = np.random.default_rng(0)
    schema = pa.schema({"task": pa.int32(), "id": nodes["id"].type, "label": pa.int64(), "score": pa.float32()})
    accuracies = []
    with pq.ParquetWriter(out, schema, use_dictionary=["task", "label"]) as writer:
        for task in range(tasks):
            train = np.concatenate([random.choice(own, shots, replace=False) for own in members])
            fitted = [(RidgeClassifierCV([1.0]).fit(rows[train], classes[train]), rows) for rows in candidates]
            model, rows = max(fitted, key=lambda pair: pair[0].best_score_)
            pool = rows[random.integers(len(rows), size=POOL)]
            model = RidgeClassifier().fit(np.vstack([rows[train], pool]), np.r_[classes[train], model.predict(pool)])
            weight, bias = (torch.from_numpy(array).float() for array in (model.coef_, model.intercept_))
            score, best = torch.addmm(bias, torch.from_numpy(rows), weight.T).softmax(1).max(1)
            labels = model.classes_[best]
            accuracies.append(np.delete(labels == classes, train).mean())
            columns = [np.full(len(rows), task, np.int32), nodes["id"], labels, score.numpy()]
            writer.write_table(pa.table(columns, schema=schema))
    print(np.mean(accuracies))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
