"""The public functions: their arguments, the flags and the job keys are the same, and they leave the caller alone."""

import inspect
import logging
import os
import random
import subprocess
import sys
import typing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pydantic_core import PydanticUndefined

import distgp
from distgp import api, settings
from distgp.cli import VERBS, main
from distgp.config import Registry
from distgp.pipeline.planner import SECTIONS, plan_job
from tests.released.cases import flags_of

TINY = {"hidden": 8, "steps": 6, "batch_size": 16, "dropout": 0.5, "workers": 1}


def arguments_of(verb):
    parameters = inspect.signature(getattr(distgp, verb)).parameters
    return {name: one for name, one in parameters.items() if name not in ("set", "options", "more_stores")}


@pytest.mark.parametrize("verb", VERBS)
def test_arguments_flags_and_job_keys_are_in_step(verb):
    kind = getattr(settings, f"{verb.title()}Settings", settings.VerbSettings)
    assert verb not in SECTIONS or SECTIONS[verb].settings is kind
    fields = {field.alias or name: field for name, field in kind.model_fields.items() if name != "options"}
    arguments = arguments_of(verb)
    assert arguments.keys() == fields.keys()
    for name, argument in arguments.items():
        default = PydanticUndefined if argument.default is argument.empty else argument.default
        may_be_unstated = verb == "run" or (verb == "tune" and name in ("method", "seed"))
        assert default == fields[name].default or (may_be_unstated and default is None), name
    keywords = {f"--{name.replace('_', '-')}" for name, one in arguments.items() if one.kind is one.KEYWORD_ONLY}
    assert {flag for flag in flags_of(verb) if not flag.startswith("--no-")} - {"--help", "--set"} == keywords


@pytest.mark.parametrize("verb", VERBS)
def test_every_argument_is_typed_and_explained(verb, capsys):
    function = getattr(distgp, verb)
    assert function is getattr(api, verb) and inspect.getsourcefile(function) == api.__file__
    assert typing.get_type_hints(function).keys() == {*inspect.signature(function).parameters, "return"}
    for name in arguments_of(verb):
        assert name in function.__doc__ and f" {name}: " in function.__doc__ + api.__doc__, name
    with pytest.raises(SystemExit):
        main([verb, "--help"])
    page = " ".join(capsys.readouterr().out.split())
    assert "VALUE --" not in page and "VALUE [" not in page  # a flag without help


def test_editors_see_every_public_name():
    source = inspect.getsource(distgp).partition("__version__")[0]
    assert all(name in source and getattr(distgp, name) for name in distgp.__all__)


def test_set_reaches_nested_keys_of_a_job(tmp_path):
    (tmp_path / "job.yaml").write_text("experiment: {name: drop-ratio, pretrain: {hidden: 4, steps: 9, lr: 0.1}}")
    changes = {"experiment.pretrain.steps": 2, "experiment.pretrain.lr": None}
    plan = plan_job(settings.RunSettings.gather({"job": tmp_path / "job.yaml", "set": changes}, "run"))
    assert plan.variants[0][1][0].settings.own.pretrain == {"hidden": 4, "steps": 2}
    with pytest.raises(distgp.InputError, match="cannot be set inside 'drop-ratio'"):
        distgp.run(tmp_path / "job.yaml", set={"experiment.name.first": 1})


def test_options_reach_a_methods_settings_behind_the_verbs_own(small_store, small_model, tmp_path, monkeypatch):
    given = {"steps": 1, "test_episodes": 1, "set": {"options.steps": 7}}
    start = distgp.info(distgp.meta(small_store, model=small_model, out=tmp_path / "start", workers=1, **given))
    assert (start["schedule"]["steps"], start["options"]["steps"]) == (1, 7)

    class Nested(distgp.Objective):
        class Config(distgp.ObjectiveConfig):
            weights: dict[str, float]

        sample = loss = None

    monkeypatch.setattr(Registry, "ADDED", {})
    distgp.register_objective("nested", Nested)
    given = {"method": "nested", "steps": 0, "weights": [1], "set": {"options.weights.edge": 2}}
    assert distgp.info(distgp.pretrain(small_store, out=tmp_path / "model", **given))["options"] == {
        "weights": {"edge": 2}
    }


def test_no_verb_moves_the_callers_generators_or_environment(small_store, tmp_path):
    def state():
        numbers = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return numbers, dict(os.environ), torch.get_num_threads(), torch.is_grad_enabled()

    import sklearn  # noqa: F401  which sets two OpenMP variables when it is first imported

    before = state()
    model = distgp.pretrain(small_store, out=tmp_path / "model", method="gft", **TINY)
    distgp.meta(small_store, model=model, out=tmp_path / "start", steps=1, test_episodes=1, workers=1)
    for method in ("auto", "gft", "supervised", "all-in-one"):
        steps = {} if method == "auto" else {"steps": 2}
        distgp.tune(small_store, model=model, out=tmp_path / method, method=method, shots=1, tasks=1, **steps)
        distgp.predict(tmp_path / method)
    distgp.embed(small_store, model=model)
    distgp.load_encoder(model)
    distgp.report(tmp_path / "auto")
    distgp.doctor()
    assert state() == before


def test_two_threads_pretrain_what_each_would_alone(small_store, tmp_path):
    def fingerprint(name, seed):
        return distgp.info(distgp.pretrain(small_store, out=tmp_path / f"{name}{seed}", seed=seed, **TINY))[
            "fingerprint"
        ]

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(fingerprint, ["together"] * 2, [0, 1]))
    assert together == [fingerprint("alone", 0), fingerprint("alone", 1)]


def test_only_the_command_retunes_malloc(small_store, tmp_path):
    program = f"""
import distgp, distgp.allocator
distgp.allocator.ctypes = None  # any use of it fails
model = distgp.pretrain({small_store!r}, out="model", steps=1, workers=1)
distgp.tune({small_store!r}, model=model, out="prompts", method="linear", shots=1, tasks=1, workers=1)
from distgp.cli import main
main(["--version"])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (tmp_path / "prompts/prompts.json").exists() and "reuse_freed_memory" in done.stderr


def test_messages_go_through_the_distgp_logger(small_store, small_model, capsys, caplog):
    with caplog.at_level(logging.WARNING, "distgp"):
        distgp.embed(small_store, model=small_model)
    assert capsys.readouterr().err == ""
    distgp.embed(small_store, model=small_model)
    assert capsys.readouterr().err.count("Placement is local") == 1
