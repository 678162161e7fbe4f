PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN ?= $(VENV)/bin/
# With BIN= the checks use the Python on PATH, and install nothing.
INSTALLED = $(if $(BIN),$(VENV)/.dev)
DEMO = runs/demo

.PHONY: demo test lint test-cluster gpu-check

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

demo: $(VENV)/.demo
	@$(BIN)python demo/corpus.py $(DEMO)-corpus
	@$(BIN)hgclr train demo --data $(DEMO)-corpus --out $(DEMO) \
		$$($(BIN)python -c 'import torch; print("" if torch.cuda.is_available() else "--cluster.workers 2")')
	@$(BIN)hgclr evaluate $(DEMO) $(DEMO)-corpus
	@$(BIN)hgclr predict $(DEMO) --text "Broke her wrist" --text "Blocked artery in the heart" \
		--text "Fear of open spaces" --text "Cloudy lens in the left eye"

lint: $(INSTALLED)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)lint-imports
	$(BIN)mypy

# Two test processes with one thread each, since OpenMP threads that share a core slow each other severalfold.
test: lint
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)pytest --quiet --numprocesses 2 --dist worksteal

test-cluster: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)pytest --quiet -m cluster

# BENCH takes the check's options, such as BENCH='--data corpus --tokenizer directory'.
gpu-check: $(INSTALLED)
	$(BIN)python -m benchmarks.gpu_check $(BENCH)
