import json
import subprocess
import sys

import pandas as pd
import pytest

from distgp.cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edges.csv").write_text("src,dst\n1,2\n2,3\n3,4\n")
    (tmp_path / "nodes.csv").write_text("id,size,label\n1,0.5,a\n2,1.5,a\n3,0.25,b\n4,2.5,b\n")

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        return ended.value.code, *capsys.readouterr()

    return run


def test_the_four_commands_and_their_flags(command, tmp_path):
    for line in (
        "shard --edges edges.csv --nodes nodes.csv --out store --parts 2 --memory 2GB --directed",
        "pretrain store store --out model --method graphprompt --encoder gin --hidden 8 --fanout 2,-1,2 --svd 3 "
        "--batch-size 4 --steps 2 --placement local --seed 3 --device cpu --set temperature=0.5 --set lr=1e-2",
        "tune store --model model --out prompts --method linear --shots 1 --tasks 2 --level node --no-regression",
        "predict prompts --out answers.parquet",
        "embed store --model model --out z.csv",
    ):
        assert command(line)[0] == 0, line
    store, model = (json.loads(command(f"info {name} --json")[1]) for name in ("store", "model"))
    assert [store[key] for key in ("nodes", "edges", "features", "graphs", "parts")] == [4, 3, 1, 1, 2]
    assert (model["fanout"], model["options"]["temperature"], model["schedule"]["lr"]) == ([2, -1, 2], 0.5, 0.01)
    assert "floor_accuracy" in command("info prompts")[1]
    assert (tmp_path / "z.csv").read_text().startswith('"id","z","structure"\n')


def test_flags_that_are_given_twice_add_up(command, tmp_path):
    (tmp_path / "more.csv").write_text("src,dst\n4,1\n")
    (tmp_path / "a.csv").write_text("1:x\n2:x\n")
    (tmp_path / "b.csv").write_text("3:я\n", "cp1251")
    tables = "--edges edges.csv --edges more.csv --nodes nodes.csv"
    status, _, said = command(f"shard {tables} --ignore size --ignore label --out store --out store")
    assert status == 0 and 'left out "size", "label"' in said and "4 nodes, 8 edges" in said
    assert 'Read nodes.csv, with a header. Numbers: "id", "size". Text: "label".' in said
    reading = "--separator : --encoding cp1251 --no-header"
    assert command(f"tune store --method floor --labels a.csv --labels b.csv {reading} --out prompts")[0] == 0
    assert command(f"predict prompts --items a.csv --items b.csv {reading} --all-classes --out answers.csv")[0] == 0
    answers = pd.read_csv(tmp_path / "answers.csv")
    assert (set(answers.id), set(answers.label)) == ({1, 2, 3}, {"x", "я"})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shard --edges edges.csv --out x --out y", "--out is given twice, as x and as y"),
        ("shard --edges edges.csv --out x --directed --no-directed", "--directed and --no-directed"),
        ("shard --edges edges.csv --out x --parts 2 --set parts=3", "parts is given twice"),
        ("pretrain store --out x --set lr=0.1 --set lr=0.2", "lr is given twice"),
        ("shard --graphs edges.csv --id src --out x", "with --graph"),
        ("shard --edges lost.csv --out x", "lost.csv"),
        ("shard --edges edges.csv --out store", "store already exists. Pass --overwrite"),
        ("pretrain lost --out x", "lost: no store here"),
        ("pretrain store --out store --overwrite", "not a distgp model"),
        ("pretrain store --out edges.csv/x", "edges.csv/x"),
        ("pretrain store --out x --encoder sgae", 'Did you mean "sage"'),
        ("pretrain store --out x --fanout 10,0", '"fanout" is'),
        ("pretrain store --out x --set temprature=1 --method graphprompt", 'Did you mean "temperature"'),
        ("pretrain store --out x --set lr", "write it as KEY=VALUE"),
        ("pretrain store --out x --workers 0", '"workers" is'),
        ("pretrain store --out x --address 127.0.0.1:1", "no Ray cluster answers there"),
        ("tune store --out x --method floor", "either --labels FILE, or --shots K"),
        ("tune store --out x --shots 1", "needs --model"),
        ("tune store --out x --shots 1 --model store", "store: no model here"),
        ("tune store --out x --method floor --shots 2", 'class "a" has only 2 labelled nodes'),
        ("predict store --out x.csv", "store: no prompts here"),
        ("info edges.csv", "edges.csv: is not a store"),
        ("run lost.yaml", "lost.yaml: the job file was not found"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_writes_nothing(command, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr("distgp.cluster.runtime.is_running", lambda: False)  # other tests may have Ray up
    command("shard --edges edges.csv --nodes nodes.csv --out store")
    before = sorted(tmp_path.rglob("*"))
    code, _, error = command(line)
    assert code == 2 and message in error and error.count("\n") == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("arguments", [["--help"], ["tune", "--help"], ["info", "STORE"]])
def test_help_and_info_import_neither_torch_nor_ray(small_store, arguments):
    arguments = [small_store if word == "STORE" else word for word in arguments]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "distgp", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported and not imported & {"torch", "ray"}


def test_doctor_names_what_is_missing_and_fails_on_an_unusable_gpu(command, monkeypatch):
    from distgp.stages import doctor

    find = doctor.importlib.util.find_spec
    monkeypatch.setattr(
        doctor.importlib.util, "find_spec", lambda name, *more: None if name == "pyg_lib" else find(name, *more)
    )
    code, printed, _ = command("doctor")
    assert code == 0 and "sampled a batch" in printed and "pyg-lib        missing" in printed and " install " in printed
    monkeypatch.setattr(doctor, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    code, printed, _ = command("doctor")
    assert code == 1 and "has an NVIDIA GPU, but torch" in printed
