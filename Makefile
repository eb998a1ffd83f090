# CONDA=none builds .venv with pip alone, even where micromamba, mamba or conda is on the PATH.
BIN := .venv/bin

.PHONY: run test test-cluster lint

run: .venv/.installed
	$(BIN)/distgp run jobs/quickstart.yaml --overwrite

test: .venv/.installed-dev
	$(BIN)/python -m pytest -q

# Several hosts in network namespaces, with the store on S3. Needs root, iproute2 and seaweedfs.
test-cluster: .venv/.installed-dev
	$(BIN)/python -m pytest -q -m cluster

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml deploy/environment.yml deploy/constraints.txt
	sh deploy/make-venv.sh .venv
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev,molecules,text]'
	touch $@
