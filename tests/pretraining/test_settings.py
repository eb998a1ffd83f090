"""A method's `Config` class shows the defaults that users get."""

import pytest

import distgp
from distgp.pretraining.objectives import OBJECTIVES
from distgp.tuning.methods import TUNERS
from tests.trainers import stopped_after


@pytest.mark.parametrize("method", OBJECTIVES.names())
def test_an_objective_on_a_single_graph_gets_the_defaults_of_its_class(small_store, tmp_path, method):
    model = distgp.pretrain(small_store, out=tmp_path / "model", method=method, steps=0, structure="off", workers=1)
    options = distgp.info(model)["options"]
    shown = OBJECTIVES[method].Config().model_dump(mode="json")
    if method == "gft":  # an epoch, if that is less
        assert options.pop("reset_after") == min(distgp.info(small_store)["nodes"], shown.pop("reset_after"))
    assert options == shown


@pytest.mark.parametrize("method", ["graphprompt", "all-in-one", "gft", "linear", "finetune", "supervised"])
def test_a_tuner_gets_the_defaults_of_its_class(small_store, small_model, tmp_path, method):
    out = tmp_path / "prompts"
    distgp.tune(small_store, model=small_model, out=out, method=method, shots=1, tasks=1, steps=0, workers=1)
    assert distgp.info(out)["options"] == TUNERS[method].Config(steps=0).model_dump(mode="json")


def test_a_job_that_recorded_the_former_name_of_the_keyed_sampler_resumes(small_store, tmp_path, capsys):
    settings = {"out": tmp_path / "model", "hidden": 4, "steps": 10, "structure": "off", "workers": 1}
    with stopped_after(6):
        distgp.pretrain(small_store, sampler="keyed", **settings)
    recorded = tmp_path / "model/unfinished.json"
    recorded.write_text(recorded.read_text().replace('"keyed"', '"torch"'))
    with pytest.raises(distgp.InputError, match="sampler"):
        distgp.pretrain(small_store, sampler="torch", **settings)
    distgp.pretrain(small_store, sampler="keyed", **settings)
    assert "resuming after step 6" in capsys.readouterr().err
