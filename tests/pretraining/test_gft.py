import copy
import sys
from contextlib import closing

import pytest
import safetensors.torch
import torch
from torch.nn.functional import cosine_similarity, mse_loss, normalize
from torch.testing import assert_close

from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling import keys
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store
from tests.graphs import awkward_graph, edge_list
from tests.vocabulary import TREES, example_quantiser

RULES = ["vocab", "ortho_only", "ema"]


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return awkward_graph(tmp_path_factory.mktemp("gft"), edge_width=3)


def trainer_of(graph, world=None, **settings):
    small = {"hidden": 8, "codebooks": 2, "codes": 6, "batch_size": 13, "steps": 8, "fanout": [-1, -1], "inputs": "raw"}
    recipe = PretrainSpec.resolve("gft", small | settings, 1, [graph])
    return recipe.trainer(recipe.untrained([graph]), [graph], world or World())


def advance(trainer, *steps):
    for step in steps:
        trainer.step(step, trainer.loader.batch(step))


def test_the_worked_example(graph):
    objective = trainer_of(graph).objective
    objective.quantiser = example_quantiser()
    found = objective.quantiser(TREES)
    terms = {name: float(term) for name, term in objective.vocabulary_terms(found.y, found.codes).items()}
    assert terms == pytest.approx({"vocab": 0.0364, "commit": 0.0364, "ortho": 0.2222}, abs=1e-4)


def test_the_papers_loss_equals_its_formula_on_the_whole_graph(graph):
    trainer = trainer_of(graph, preset="paper", norm="none", dropout=0, drop_edges=0.4, link_share=0.3, gamma=2)
    advance(trainer, 0, 1)  # the teacher now differs from the encoder
    own, batch = trainer.objective, trainer.loader.batch(2)
    x, (edges, _, attr) = graph.features.span(0, 40), edge_list(graph)
    nodes = batch.augmented.blocks[-1].surroundings.target_nodes[batch.augmented.roots]
    roots, linked, unlinked = nodes.split([13, len(batch.links), len(batch.non_links)])
    stored = {tuple(pair): row for row, pair in enumerate(edges.T.tolist())}
    links = [stored[pair] for pair in zip(linked.tolist(), roots[batch.links].tolist(), strict=True)]
    assert len(links) == len(unlinked) > 3
    assert not stored.keys() & set(zip(unlinked.tolist(), roots[batch.non_links].tolist(), strict=True))

    kept = keys.uniform(keys.subkey(1, 2, "edges"), edges.amin(0), edges.amax(0)) >= 0.4
    shown = batch.augmented.x.any(0)
    assert shown.sum() == 4 and not kept[links].any()  # an edge to reconstruct is absent from the input
    z = own.encoder.on_edges(x * shown, edges[:, kept], edge_attr=attr[kept])
    y, book = normalize(own.quantiser.project(z).view(40, 2, 8), dim=2), own.quantiser.codes
    c = torch.stack([book[head][(y[:, head] @ book[head].T).argmax(1)] for head in range(2)], 1)
    q = own.merge((y + (c - y).detach()).flatten(1) * 8**0.5)
    d, clean = own.to_links(q), own.teacher.on_edges(x, edges, edge_attr=attr)
    expected = (
        mse_loss(y[roots].detach(), c[roots])
        + 10 * mse_loss(y[roots], c[roots].detach())
        + 100 * mse_loss(own.to_features(q[roots]), x[roots])
        + (1 - cosine_similarity(own.to_teacher(q), clean))[roots].square().mean()
        - 0.01 * (d[roots[batch.links]] * d[linked]).sum(1).sigmoid().log().mean()
        - 0.01 * (1 - (d[roots[batch.non_links]] * d[unlinked]).sum(1).sigmoid()).log().mean()
        + 100 * mse_loss(own.to_edge(torch.cat([q[roots[batch.links]], q[linked]], 1)), attr[links])
        + sum((codes @ codes.T - torch.eye(6)).square().sum() / 36 for codes in book) / 2
    )
    loss = own.loss(batch)
    assert_close(loss, expected, rtol=2e-6, atol=0)
    weights = list(own.encoder.parameters())
    assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights), rtol=1e-3, atol=1e-4)


def test_the_teacher_is_a_frozen_running_average(graph):
    trainer = trainer_of(graph, teacher_decay=0.75, norm="batch", dropout=0.5)
    own, before = trainer.objective, copy.deepcopy(trainer.objective.encoder.state_dict())
    advance(trainer, 0)
    expected = {name: 0.75 * before[name] + 0.25 * now for name, now in own.encoder.state_dict().items()}
    assert_close(dict(own.teacher.state_dict()), expected)
    assert own.encoder.training and not own.teacher.training


@pytest.mark.parametrize("rule", RULES)
def test_what_moves_the_codes_apart_from_orthogonality(graph, rule):
    trainer = trainer_of(graph, codebook_rule=rule, ortho_weight=0, reset_after=0, norm="none")
    own = trainer.objective
    before = own.quantiser.codes.detach().clone()
    found = own.quantiser(own.encoder(trainer.loader.batch(0).augmented)[:13])
    advance(trainer, 0)
    moved = (own.quantiser.codes - before).norm(dim=2) > 1e-5
    assert torch.equal(moved, (own.code_counts > 0) & (rule != "ortho_only")) and not moved.all()
    assert_close(own.quantiser.codes.norm(dim=2), torch.ones(2, 6))
    for head, code in moved.nonzero().tolist() if rule == "ema" else ():
        total = 0.8 * before[head, code] + 0.2 * found.y[found.index[:, head] == code, head].sum(0)
        assert_close(own.quantiser.codes[head, code], total / total.norm())


@pytest.mark.parametrize("rule", RULES)
def test_only_a_code_that_was_idle_for_a_whole_round_moves_to_a_batch_vector(graph, rule):
    trainer = trainer_of(graph, codebook_rule=rule, codes=10, reset_after=26, lr=1e-9, norm="none")
    own = trainer.objective
    advance(trainer, 0)
    with torch.no_grad():
        own.quantiser.codes[:, 9] = -own.quantiser.codes.mean(1)  # far from every tree
    advance(trainer, 1)
    before, found = (
        own.quantiser.codes.detach().clone(),
        own.quantiser(own.encoder(trainer.loader.batch(2).augmented)[:13]),
    )
    assert (torch.einsum("nhw,hw->nh", found.y, before[:, 9]) < 0.5).all()
    advance(trainer, 2)
    dead = own.code_counts == 0
    assert dead[:, 9].all() and own.code_counts.sum(1).tolist() == [26, 26]
    for head in range(2):
        assert_close(own.quantiser.codes[head, dead[head]], found.y[: dead[head].sum(), head])
    assert rule == "ema" or torch.allclose(own.quantiser.codes[~dead], before[~dead], atol=1e-5)
    assert own.logs["code_usage"] > 0 and 1 <= own.logs["perplexity"] <= 10


def test_without_a_quantiser_the_model_has_no_vocabulary(graph):
    trainer = trainer_of(graph, quantise=False)
    advance(trainer, 0)
    assert sorted(trainer.objective.logs) == ["edge_loss", "feature_loss", "link_loss", "semantic_loss"]
    assert not [name for name in trainer.objective.state_dict() if "cod" in name.replace("encoder", "")]


def codebooks_of(store, world):
    """Codes and counts after each step. There are more codes than a batch can use, so resets do happen."""
    found = {}
    for rule in RULES:
        settings = {"codebook_rule": rule, "codes": 24, "reset_after": 26, "norm": "layer"}
        trainer = trainer_of(LocalGraph(Store.open(store)), world, **settings)
        for step in range(5):
            advance(trainer, step)
            found[f"{rule} codes {step}"] = trainer.objective.quantiser.codes.detach().clone()
            found[f"{rule} counts {step}"] = trainer.objective.code_counts.clone()
    return found


@pytest.mark.cluster
def test_two_workers_hold_one_workers_codebook_after_every_step(ray_executor, small_store, tmp_path):
    import ray.cloudpickle

    def work(rank):
        world = World.of(rank)
        safetensors.torch.save_file(codebooks_of(small_store, world), tmp_path / f"{world.rank}-of-{world.size}")

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with closing(ray_executor):
        ray_executor.run_ranks(work)
    first, second = (safetensors.torch.load_file(tmp_path / f"{rank}-of-2") for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, codebooks_of(small_store, World()), atol=1e-3, rtol=0)
    assert all((first[f"{rule} counts 2"] == 0).any() for rule in RULES)
