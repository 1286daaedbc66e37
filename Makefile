PYTHON ?= python3
RESULTS ?= benchmarks/results/gpu.json
PHOTOS ?= $(wildcard $(or $(PYLATENT_TEST_DATA),../shared/data)/photos)
DATA ?= $(wildcard $(or $(PYLATENT_TEST_DATA),../shared/data))
BIN := .venv/bin
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test lint format bench gpu-check

demo: .venv/built
	$(BIN)/pylatent extract examples/rollouts --model examples/vae --out build/demo --overwrite \
		--devices cpu

# Two processes share the cores, so idle OpenMP threads must sleep, not spin. Sorting files by their
# number of tests would leave the slowest for last.
test: .venv/built-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 10

lint: .venv/built-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/built-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

# PHOTOS is a tree of JPEGs. DATA has real videos. Without them, the benchmarks generate some.
bench: .venv/built-dev
	$(BIN)/python -m benchmarks --out build/benchmarks.json $(if $(PHOTOS),--photos '$(PHOTOS)') \
		$(if $(DATA),--data '$(DATA)')

# Uses $(PYTHON) as it is, and no network. WHEELS is a folder of whatever packages that lacks.
# ONLY runs just the steps whose names contain it.
gpu-check:
	PYTHON='$(PYTHON)' WHEELS='$(WHEELS)' RESULTS='$(RESULTS)' ONLY="$(ONLY)" .ci/gpu-check

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/built: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/built-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/built
