"""deploy/, as far as it can be checked without Docker, Kubernetes, Slurm or a cloud."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from distgp import cli
from distgp.errors import InputError
from distgp.pipeline.planner import plan_job
from distgp.stages import run

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
ARGUMENTS = dict(re.findall(r"^ARG (\w+)=(\S+)", DOCKERFILE, re.MULTILINE))
RAYJOB = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())["spec"]
CLUSTER = RAYJOB["rayClusterSpec"]
SERVICE = yaml.safe_load((DEPLOY / "rayservice.yaml").read_text())["spec"]
CLUSTERS = [CLUSTER, SERVICE["rayClusterConfig"]]
GPU = "nvidia.com/gpu"
PODS = [
    RAYJOB["submitterPodTemplate"],
    *(g["template"] for cluster in CLUSTERS for g in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]),
]


@pytest.fixture
def planned(monkeypatch):
    """Pass a command through distgp's own parser and planner. Gives each stage's settings, and runs nothing."""

    def plan(words):
        stages = {}

        def plan_only(settings):
            assert settings.job == "jobs/reddit.yaml"
            stages.update({step.verb: step.settings for step in plan_job(settings).variants[0][1]})

        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(run, "run", plan_only)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        assert words[0] == "distgp"
        with pytest.raises(SystemExit) as end:
            cli.main([word.removeprefix("/opt/distgp/") for word in words[1:]])
        assert end.value.code == 0
        assert list(stages) == ["shard", "pretrain", "tune", "predict"]
        return stages

    return plan


def ray_options(words):
    """A `ray` command's options as Ray's own parser reads them. Nothing is started."""
    from ray.scripts.scripts import cli as ray_cli

    assert words[0] == "ray"
    return ray_cli.commands[words[1]].make_context(words[1], words[2:]).params


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


def test_the_image_has_versions_that_distgp_accepts_and_copies_files_that_exist():
    wanted = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    ranges = {requirement.name: requirement.specifier for requirement in wanted}
    assert ARGUMENTS["TORCH"] in ranges["torch"]
    assert ARGUMENTS["RAY"] in ranges["ray"]
    assert {cluster["rayVersion"] for cluster in CLUSTERS} == {ARGUMENTS["RAY"]}
    sources = [name for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE) for name in line.split()[:-1]]
    assert "jobs" in sources
    assert [name for name in sources if not (ROOT / name).exists()] == []


def test_every_pod_runs_as_the_images_unprivileged_user():
    user = int(re.findall(r"^USER (\d+)", DOCKERFILE, re.MULTILINE)[-1])
    assert user > 0
    assert all(cluster["authOptions"] == {"mode": "token"} for cluster in CLUSTERS)
    for pod in PODS:
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert pod["spec"]["securityContext"]["runAsUser"] == user
        assert not any(one["securityContext"]["allowPrivilegeEscalation"] for one in pod["spec"]["containers"])


def test_pod_templates_fit_the_kubernetes_schema():
    checker = pytest.importorskip("kubernetes_validate")
    for pod in PODS:
        checker.validate({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **pod}, "1.33", strict=True)


def test_the_rayjob_asks_for_as_many_trainers_as_it_has_gpus(planned):
    pretrain = planned(shlex.split(RAYJOB["entrypoint"]))["pretrain"]
    gpus = [
        group["replicas"] * int(group["template"]["spec"]["containers"][0]["resources"]["limits"].get(GPU, 0))
        for group in CLUSTER["workerGroupSpecs"]
    ]
    assert (pretrain.workers, pretrain.device, pretrain.placement) == (sum(gpus), "cuda", "auto")
    assert 0 in gpus
    assert pretrain.out.startswith("s3://")


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # Ray's own models
def test_ray_serve_builds_the_rayservices_application_only_with_a_token(monkeypatch):
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    (config,) = ServeDeploySchema(**yaml.safe_load(SERVICE["serveConfigV2"])).applications
    build = import_attr(config.import_path)
    monkeypatch.delenv("DISTGP_TOKEN", raising=False)
    with pytest.raises(InputError, match="needs a bearer token"):
        build(config.args)
    monkeypatch.setenv("DISTGP_TOKEN", "secret")
    (group,) = SERVICE["rayClusterConfig"]["workerGroupSpecs"]
    assert build(config.args)._bound_deployment.num_replicas == group["replicas"]


def test_the_launcher_file_fits_rays_schema_and_its_commands_fit_its_hosts(planned):
    from ray.autoscaler._private.util import validate_config

    text = (DEPLOY / "cluster.yaml").read_text()
    config = yaml.safe_load(text)
    validate_config(config | {"cluster_synced_files": []})  # `ray up` fills this one in
    assert config["auth_mode"] == "token"
    check, start = config["head_start_ray_commands"][0].split(" || ")
    assert ray_options(shlex.split(check))["address"] == "localhost:6379"
    assert ray_options(shlex.split(start))["head"]
    assert ray_options(shlex.split(config["worker_start_ray_commands"][0]))["address"]
    wait, job = map(shlex.split, re.findall(r'ray exec \S+ "(.*)"', text))
    kinds = [(kind.get("min_workers", 0), kind["resources"]) for kind in config["available_node_types"].values()]
    assert int(wait[-1]) == 1 + sum(count for count, _ in kinds)
    pretrain = planned(job)["pretrain"]
    assert (pretrain.workers, pretrain.placement) == (sum(count * has.get("GPU", 0) for count, has in kinds), "auto")
    # Once a worker names a profile, Ray's default role for the head could not hand it over.
    assert all("IamInstanceProfile" in kind["node_config"] for kind in config["available_node_types"].values())


@pytest.mark.parametrize(("driver", "torch"), [("550.127.05", "2.8.0"), ("580.65.06", "2.13.0")])
def test_make_and_doctor_choose_a_torch_that_the_driver_can_run(tmp_path, monkeypatch, driver, torch):
    from distgp.stages import doctor

    (tmp_path / "bin").mkdir()
    bodies = {
        "nvidia-smi": f'[ "$1" = -L ] && echo "GPU 0" || printf "{driver}\\n{driver}\\n"',
        "python": f'while [ "$1" != --constraint ]; do shift; done; cat "$2" > {tmp_path}/constraints',
        "distgp": "true",
    }
    for name, body in bodies.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
    subprocess.run(["sh", "deploy/make-venv.sh", tmp_path], cwd=ROOT, check=True)
    assert (tmp_path / "constraints").read_text().endswith(f"torch=={torch}\n")
    assert ("torch==2.8.0" in doctor._cuda_install("pip")) == (torch == "2.8.0")


def submit(folder, head="exec sleep 60", job="exit 0"):
    """Run the Slurm script among stand-ins that only note their arguments. Gives its result and those calls."""
    started = f'"$(grep -cs ^AWS_CONFIG_FILE {folder}/aws)"'
    bodies = {
        "scontrol": "printf 'a\\nb\\nc\\n'",
        "srun": 'while [ "$1" != env ]; do shift; done; exec "$@"',
        "ray": f'[ "$1" = start ] || exec test -e {folder}/up; env | grep ^AWS_ >> {folder}/aws; {head}',
        "python": f'[ "$1" = -c ] && exec {sys.executable} "$@"; until [ {started} = 3 ]; do sleep 0.02; done',
        "distgp": f'echo "$RAY_AUTH_MODE $RAY_AUTH_TOKEN" > {folder}/token; {job}',
    }
    for name, body in bodies.items():
        (folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {folder}/calls\n{body}\n')
        (folder / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "[a-c]", "SLURM_CPUS_PER_TASK": "8", "SLURM_GPUS_ON_NODE": "2"}
    result = subprocess.run(
        [tool("bash"), "deploy/slurm.sh", "/runs/reddit", "--seed", "7"],
        cwd=ROOT,
        env={"PATH": f"{folder}:{os.defpath}", "HOME": str(folder), "TMPDIR": str(folder), **slurm},
        capture_output=True,  # returns only once every step that the script began has ended
        text=True,
        timeout=30,
    )
    return result, [line.split() for line in (folder / "calls").read_text().splitlines()]


def test_the_slurm_script_starts_each_node_runs_the_job_and_passes_on_its_status(tmp_path, planned):
    (tmp_path / "up").touch()
    result, calls = submit(tmp_path, job="exit 2")
    assert result.returncode == 2
    assert sorted(call[3] for call in calls if call[0] == "srun") == [f"--nodelist={node}" for node in "abc"]
    assert all("--gpus-per-node=2" in call for call in calls if call[0] == "srun")
    starts = [ray_options(call) for call in calls if call[:2] == ["ray", "start"]]
    assert sorted((start["head"], start["address"], start["num_gpus"]) for start in starts) == [
        (False, "a:6379", 2),
        (False, "a:6379", 2),
        (True, None, 2),
    ]
    assert ray_options(next(call for call in calls if call[1] == "health-check"))["address"] == "a:6379"
    pretrain = planned(calls[-1])["pretrain"]
    assert (pretrain.workers, pretrain.address, pretrain.seed, pretrain.out) == (6, "a:6379", 7, "/runs/reddit/model")
    files = {f"AWS_SHARED_CREDENTIALS_FILE={tmp_path}/.aws/credentials", f"AWS_CONFIG_FILE={tmp_path}/.aws/config"}
    assert sorted((tmp_path / "aws").read_text().split()) == sorted([*files] * 3)
    mode, token = (tmp_path / "token").read_text().split()
    assert (mode, len(token)) == ("token", 64)
    assert token not in (tmp_path / "calls").read_text()


def test_the_slurm_script_stops_when_the_head_dies(tmp_path):
    result, calls = submit(tmp_path, head="exit 1")
    assert result.returncode == 1
    assert "head did not start on a" in result.stderr
    assert "distgp" not in [call[0] for call in calls]


def test_waiting_for_hosts_ends_when_they_are_there_or_time_is_up(ray_executor, monkeypatch, capsys):
    main = runpy.run_path(str(DEPLOY / "wait_for_hosts.py"))["main"]
    monkeypatch.setattr(sys, "argv", ["wait", "auto", "1"])
    main()
    assert "Hosts in the cluster: 1." in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["wait", "auto", "2", "--timeout", "0"])
    with pytest.raises(SystemExit, match="Only 1 of 2 hosts"):
        main()


@pytest.mark.parametrize(("linter", "pattern"), [("shellcheck", "*.sh"), ("hadolint", "Dockerfile")])
def test_linters_find_nothing(linter, pattern):
    result = subprocess.run([tool(linter), *DEPLOY.glob(pattern)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
