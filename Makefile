PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

export WANDB_MODE := disabled
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test examples lint docs bench gpu gpu-sweep gpu-rehearsal install

demo: $(READY)
	@$(BIN)/interp trace "When Mary and John went to the store, John gave a drink to" --answer " Mary" --contrast " John"

test: $(READY)
	$(PYTEST) -m "not example"

examples: $(READY)
	$(PYTEST) tests/examples

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.acc
	$(BIN)/python -m benchmarks.graphs speed
	$(BIN)/python -m benchmarks.graphs large
	$(BIN)/python -m benchmarks.architectures load
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.patching
	$(BIN)/python -m benchmarks.patching --memory
	$(BIN)/python -m benchmarks.everyday tracing neurons
	$(BIN)/python -m benchmarks.behaviour resampling
	$(BIN)/python -m benchmarks.kernels
	mkdir -p dist && $(BIN)/python -m benchmarks.acc_families trace dist
	$(BIN)/python -m benchmarks.probe_costs live
	$(BIN)/python -m benchmarks.probe_costs live --tokens 16
	$(BIN)/python -m benchmarks.steering
	$(BIN)/python -m benchmarks.dc_sae_cost step
	$(BIN)/python -m benchmarks.alignment_costs
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.large_models cost
	$(BIN)/python -m benchmarks.large_models waits
	$(if $(DATA),$(BIN)/python -m benchmarks.corpora $(DATA))
	$(if $(DATA),$(BIN)/python -m benchmarks.dash_generation $(DATA))
	$(if $(DATA),$(BIN)/python -m benchmarks.gss_unlearning $(DATA) $$(mktemp -d))

# These three install nothing. Without a .venv they use $(PYTHON) as it is.
GPU := $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

gpu:
	$(GPU) $(ARGS)

gpu-sweep:
	$(GPU) card sweep --report dist/gpu-sweep.jsonl $(ARGS)

gpu-rehearsal:
	$(GPU) --rehearse card kernels analyzers tests timings sweep large_model --report dist/gpu-rehearsal.jsonl $(ARGS)

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
