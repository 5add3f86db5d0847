PYTHON ?= python3
# cuda where there is an NVIDIA driver; override with `make install DEVICE=cpu`.
DEVICE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := .venv/bin
INSTALLED := .venv/installed-$(DEVICE)
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test lint tools gpu-check image-check benchmark

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(if $(filter-out $@,$(wildcard .venv/installed-*)),--clear) .venv
	$(PIP) --editable ".[$(DEVICE),dev]"
	$(PIP) --no-deps torchrec
	touch $@

demo: install
	$(BIN)/clickrank demo

# Each worker takes whole files, whose tests share trained models and servers. They go in the order of their
# names, since xdist would leave those with few tests, which are the longest, to the end.
test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The servers that some tests need, and Petastorm's environment. Without them, those skip.
tools: .tools/conda/bin/valkey-server install
	$(BIN)/python -m benchmarks.environments petastorm

.tools/conda/bin/valkey-server:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/conda --channel conda-forge \
		seaweedfs etcd kubernetes-server kubernetes-client kustomize valkey-server

gpu-check: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.heads

image-check:
	k8s/image-check.sh

benchmark: install
	$(BIN)/python -m benchmarks $(ONLY)
