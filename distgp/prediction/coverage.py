"""Pick items so that every other one is like some pick: greedy facility location (Nemhauser et al., 1978)."""

import heapq

import torch
from torch import Tensor

#: Items that are covered already are compared with the others in blocks of so many.
BLOCK = 4096


def cover(vectors: Tensor, weights: Tensor, covered: Tensor, count: int) -> list[int]:
    """`count` rows of `vectors`, best first, that most raise Σ_i weights_i · max_pick cosine(i, pick).

    All vectors have length 1. `covered` are those of earlier picks, and a negative cosine counts as zero.
    """
    nearest = vectors.new_zeros(len(vectors))
    for block in covered.split(BLOCK) if len(covered) else ():
        nearest = torch.maximum(nearest, (vectors @ block.T).amax(1))
    cosines = vectors @ vectors.T
    gains = (cosines - nearest).relu_() @ weights
    # A gain can only fall, so one that is worked out again and still leads the old ones is the best (Minoux, 1978).
    queue = list(zip((-gains).tolist(), range(len(vectors)), strict=True))
    heapq.heapify(queue)
    picks: list[int] = []
    while queue and len(picks) < count:
        _, row = heapq.heappop(queue)
        entry = (-float((cosines[row] - nearest).relu_() @ weights), row)
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        else:
            picks.append(row)
            nearest = torch.maximum(nearest, cosines[row])
    return picks
