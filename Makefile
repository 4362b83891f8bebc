PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INSTALL := $(PIP) --editable
# The extra with the CuPy for torch's CUDA where there is a GPU, and otherwise the one given.
EXTRA = $$($(BIN)/python -c "import torch; print('cuda' + torch.version.cuda.split('.')[0] if torch.cuda.is_available() else '$(1)')")

.PHONY: demo test lint bench gpu-check

demo: .venv/.run
	$(BIN)/gpuload demo

test: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases --follow-imports=silent tests/cuda_stand_in
	$(BIN)/lint-imports

bench: .venv/.dev
	$(INSTALL) ".[bench]"
	$(BIN)/python -m pytest -q benchmarks --benchmark-quiet --table-json benchmarks.json

gpu-check: .venv/.dev
	$(BIN)/python -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	index=$$(scripts/torch-for-driver); [ -z "$$index" ] || $(PIP) $$index torch
	$(INSTALL) .
	extra=$(call EXTRA,); [ -z "$$extra" ] || $(INSTALL) ".[$$extra]"
	touch $@

.venv/.dev: .venv/.run
	$(INSTALL) ".[dev,$(call EXTRA,nvrtc)]"
	@# nnU-Net pulls in a torchvision that it never uses, and that breaks Lightning's import beside a CPU-only torch.
	$(BIN)/python -m pip uninstall --quiet --yes torchvision
	touch $@
