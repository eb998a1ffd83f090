"""Train the text encoder on a graph's links, and decide without labels whether that will pay."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from distgp.errors import InputError
from distgp.formats.manifest import TextModel
from distgp.nn.encoder import Encoder
from distgp.nn.features import unit
from distgp.nn.text import upper_layers
from distgp.ops.derived import StoredFeatures
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives.auto import walked
from distgp.pretraining.objectives.base import Draw, Objective, ObjectiveConfig, Schedule
from distgp.pretraining.trainer import Trainer
from distgp.representation.statistics import centred_directions
from distgp.representation.text import stored_embeddings
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.store.texts import check_keeps_texts, keeps_texts
from distgp.text import checked_network, encode, frozen_network, text_width

#: The linked pairs in one step, the learning rate, and the temperature of the loss.
PAIRS = 64
LEARNING_RATE = 2e-4
TEMPERATURE = 0.1
DEFAULT_STEPS = 200
#: The multiply-adds that the default may spend on the steps and on embedding every node again. That is about five
#: minutes of one core. A GPU may spend `GPU_FACTOR` times as many.
BUDGET = 1e13
GPU_FACTOR = 200
#: A store with fewer nodes has too few texts to learn from.
MIN_NODES = 5000
#: The test draws this many walks of this many steps.
WALKS = 4096
WALK_STEPS = 4
#: Links must keep to a topic: texts at the ends of a walk must be at least this share as similar as linked ones are.
MIN_PERSISTENCE = 0.4
#: The frozen embeddings must tell linked pairs from random ones with an AUROC between these two. Below that, the texts
#: say nothing of the links. Above it, they already say nearly all.
AUROC_RANGE = (0.6, 0.9)


class TextPairs(NamedTuple):
    roots: list[str]
    ends: list[str]
    #: The number of all workers' pairs together.
    size: int


class LinkedTexts(Objective[ObjectiveConfig]):
    """Each node's text must pick that of a linked node from the whole batch, and the other way round (InfoNCE).

    Its `encoder` holds only the layers that are trained, so that checkpoints hold no others.
    """

    def __init__(self, model: TextModel, world: World, schedule: Schedule, device: str) -> None:
        network = checked_network(model, device)
        super().__init__(ObjectiveConfig(), cast(Encoder, upper_layers(network).requires_grad_()), world, schedule)
        self._encode = partial(encode, network)
        self._prefix = model.document_prefix

    def sample(self, sampler: Sampler, draw: Draw) -> TextPairs:
        graph = sampler.graph
        roots = draw.items(graph.nodes, graph.device)
        ends = walked(graph, roots, draw.key("text"))
        texts = ([self._prefix + text for text in graph.texts(nodes.cpu().numpy())] for nodes in (roots, ends))
        return TextPairs(next(texts), next(texts), min(draw.batch_size, graph.nodes))

    def loss(self, batch: TextPairs) -> Tensor:
        self.encoder.eval()  # Dropout would only slow so short a run down.
        pairs = torch.stack(self._encode(batch.roots + batch.ends).vectors.chunk(2), 1)
        gathered, offset = self.world.gather(pairs.flip(1), batch.size)
        logits = pairs.transpose(0, 1) @ gathered.permute(1, 2, 0) / TEMPERATURE
        labels = torch.arange(offset, offset + len(pairs), device=pairs.device).repeat(2)
        return cross_entropy(logits.flatten(0, 1).float(), labels, reduction="sum") / (2 * batch.size)


def _text_model(graphs: Sequence[Graph]) -> TextModel:
    model = graphs[0].manifest.reading.text_model
    assert model
    return model


def text_trainer(graphs: Sequence[Graph], steps: int, precision: str, seed: int, world: World, device: str) -> Trainer:
    """Return one worker's trainer of the text encoder that the stores share."""
    schedule = Schedule.parse(
        {"steps": steps, "batch_size": max(PAIRS, world.size), "lr": LEARNING_RATE, "precision": precision}, "pretrain"
    )
    objective = LinkedTexts(_text_model(graphs), world, schedule, device)
    samplers = [Sampler(graph, StoredFeatures(graph), [1], torch.device(device)) for graph in graphs]
    return Trainer(objective, samplers, [1.0] * len(graphs), seed)


def check_trainable(graphs: Sequence[Graph]) -> None:
    """Refuse `text_steps` unless all stores keep texts, which one model has embedded."""
    for graph in graphs:
        check_keeps_texts(graph.store)
    if len({graph.manifest.node_features.text_model for graph in graphs}) > 1:
        raise InputError("pretrain: text_steps needs stores with the same --text-model. Shard them with one.")


def _will_pay(graph: Graph) -> bool:
    """Return whether the links keep to topics that the frozen embeddings do not yet show."""
    starts = nodes = torch.randperm(graph.nodes, generator=keys.generator("text test"))[:WALKS].to(graph.device)
    embedded = stored_embeddings(graph, text_width(_text_model([graph])))
    mean = unit(embedded.take(starts)).mean(0)
    own = centred_directions(embedded.take(starts), mean)
    cosines = []
    for step in range(WALK_STEPS):
        nodes = walked(graph, nodes, keys.subkey("text test", step))
        cosines.append((own * centred_directions(embedded.take(nodes), mean)).sum(1)[nodes != starts])
    by_chance = (own * own.roll(1, 0)).sum(1).sort().values
    auroc = torch.searchsorted(by_chance, cosines[0]).float().mean() / len(by_chance)
    return bool(AUROC_RANGE[0] < auroc < AUROC_RANGE[1] and cosines[-1].mean() > MIN_PERSISTENCE * cosines[0].mean())


def _work(graphs: Sequence[Graph]) -> float:
    """Return the multiply-adds of the default steps and of embedding all nodes again."""
    network = frozen_network(_text_model(graphs))
    layers = [module for module in network.modules() if isinstance(module, torch.nn.Linear)]
    forward = sum(layer.weight.numel() for layer in layers)
    backward = 2 * sum(weight.numel() for weight in upper_layers(network).parameters())
    work = 0.0
    for graph in graphs:
        texts = graph.texts(np.linspace(0, graph.nodes - 1, PAIRS).astype(int))
        tokens = float(network.preprocess(texts)["attention_mask"].sum()) / len(texts)
        work += tokens * (graph.nodes * forward + DEFAULT_STEPS / len(graphs) * 2 * PAIRS * (forward + backward))
    return work


def default_steps(graphs: Sequence[Graph], device: str) -> tuple[int, str]:
    """Return the default of `text_steps`, and what to tell the user about it, which may be nothing."""
    are_alike = len({graph.manifest.node_features.text_model for graph in graphs}) == 1
    if not (are_alike and all(graph.nodes >= MIN_NODES and keeps_texts(graph.store) for graph in graphs)):
        return 0, ""
    if not all(map(_will_pay, graphs)):
        return (
            0,
            "The text encoder stays frozen, because the links would teach it little. --set text_steps=N trains it.",
        )
    try:
        work = _work(graphs) / (BUDGET * (GPU_FACTOR if device == "cuda" else 1))
    except InputError as error:
        return 0, f"The text encoder stays frozen. {error}"
    if work > 1:
        advice = f"--set text_steps={DEFAULT_STEPS} trains it."
        return 0, f"Training the text encoder would probably pay, but costs {work:.1f} times the budget. {advice}"
    return (
        DEFAULT_STEPS,
        "The links keep to topics that the text model does not know yet. --set text_steps=0 skips this.",
    )
