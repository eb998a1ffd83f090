# CONDA=none builds .venv with pip alone, even where micromamba, mamba or conda is on the PATH.
BIN := .venv/bin
# The folder of the public datasets. Without one, `run` downloads Cora into data/, and tests that need them skip.
export DISTGP_DATA ?= $(realpath ../shared/data)

.PHONY: run test test-quick test-benchmarks test-cluster test-standin lint

# Status 2 is for bad input, which here means that Cora is neither at hand nor to be downloaded.
run: .venv/.installed
	$(BIN)/distgp run jobs/cora.yaml --overwrite || { test $$? = 2 \
		&& echo "Running the same job on a generated graph instead." \
		&& $(BIN)/distgp run jobs/quickstart.yaml --overwrite; }

# Two processes, each with a Ray instance of its own. A file stays in one, because its tests share fixtures.
test: .venv/.installed-dev
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

# For daily work: the golden results, the released files and the quick tests of each layer, in about two minutes.
QUICK := golden released nn sampling tables tasks prediction io test_cli.py test_api.py ingest/test_schema.py \
	ingest/test_overlap.py stages/test_tune.py stages/test_typed.py tuning/test_update.py tuning/test_every_tuner.py
test-quick: .venv/.installed-dev
	DISTGP_DATA= $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile $(addprefix tests/,$(QUICK))

# Each benchmark once, at a tiny size, so that none stops working unnoticed.
test-benchmarks: .venv/.installed-dev
	$(BIN)/python -m pytest -q --numprocesses 2 -m benchmark tests/test_benchmarks.py

# Slow runs on Ray, stopped workers, and hosts in network namespaces with S3. Needs root, iproute2 and seaweedfs.
test-cluster: .venv/.installed-dev
	$(BIN)/python -m pytest -q -m cluster

# The CUDA tests on a stand-in for a GPU, which also counts operations and waits. Needs g++ and conda's CPU torch.
test-standin: .venv/.installed-dev
	$(BIN)/python -m pytest -q --standin -m 'not cluster' tests/test_cuda.py tests/standin

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml deploy/environment.yml deploy/constraints.txt deploy/constraints-cuda12.txt
	sh deploy/make-venv.sh .venv
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev,molecules,serve,text]'
	touch $@
