PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
COMMA := ,
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow benchmark gpu-check

demo: $(VENV)/.installed
	$(BIN)/python scripts/make_demo_exam.py results/demo-exam/in
	$(BIN)/srzoo upscale results/demo-exam/in results/demo-exam/out --voxel-size 1 --joint --error-map --report --overwrite
	$(BIN)/python train.py --model larmor --blocks 4 --features 32 --steps 2000 --workdir runs/demo
	$(BIN)/python eval.py --checkpoint runs/demo mri-kspace-x2 --data sample --out results/demo
	$(BIN)/python train.py --model larmor --blocks 3 --features 24 --degradation slices --steps 1500 --workdir runs/demo-slices
	$(BIN)/python eval.py --checkpoint runs/demo-slices mri --data sample --out results/demo-slices

test: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.with-torch
	$(PYTEST) -m slow

$(VENV)/.with-torch: $(VENV)/.installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet --constraint benchmarks/requirements.txt torch einops
	$(BIN)/pip install --quiet --no-deps spandrel torchsr
	touch $@

# The reference implementations get an environment of their own.
benchmark: .venv-benchmark/.installed
	.venv-benchmark/bin/python -m benchmarks $(ROWS)

gpu-check: .venv-gpu-check/.installed
	.venv-gpu-check/bin/python -m benchmarks.gpu_check $(ROWS)

.venv-gpu-check/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-gpu-check
	.venv-gpu-check/bin/pip install --editable '.[cuda]'
	touch $@

.venv-benchmark/.installed: requirements.txt pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-benchmark
	.venv-benchmark/bin/pip install --editable '.$(if $(CUDA),[cuda])' --requirement benchmarks/requirements.txt
	.venv-benchmark/bin/pip install --no-deps spandrel torchsr
	touch $@

$(VENV)/.installed: requirements.txt pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test$(if $(CUDA),$(COMMA)cuda)]'
	touch $@
