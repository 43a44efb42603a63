# Each target sets up what it needs in a virtual environment of its own for this torch.
# `make test TORCH=2.11.0` picks another torch, and `PYTHON=python3.12` another Python.
TORCH = 2.13.0
PYTHON = python3
# cpu, cuda, or simulated: a stand-in for a GPU, in tests/simulated.
DEVICE = cpu
# Processes for the tests.
JOBS = $(if $(filter cuda,$(DEVICE)),logical,2)
# The first, and how many.
SEEDS = 0 2000

VENV := .venv-$(TORCH)-$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
BIN := $(VENV)/bin
SWEEP := PYTHONPATH=.:tests $(BIN)/python -m sweeps
# torch looks for ninja on the PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)
export TORCHEXT_TEST_DEVICE := $(DEVICE)

.PHONY: demo test test-slice test-threads test-frames lint coverage derivatives architectures programs
.PHONY: language bench sanitize clean
# Two pips must not write to one environment, and timings need the machine to themselves.
.NOTPARALLEL:

demo: $(VENV)/has-examples
	$(BIN)/python examples/train_ensemble.py

# The build is a step of its own, since pytest would hide its progress.
test: $(VENV)/has-test
	$(BIN)/python -m torchext.build
	$(BIN)/python -m pytest -n $(JOBS) $(ARGS)

test-slice:
	$(MAKE) test ARGS='--slice $(ARGS)'

test-threads:
	$(MAKE) test ARGS='--device-threads $(ARGS)'

test-frames:
	$(MAKE) test ARGS='--watch-frames $(ARGS)'

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find $(wildcard csrc tests examples benchmarks) \( -name '*.cpp' -o -name '*.h' \) \
		-exec $(BIN)/clang-format --dry-run -Werror {} +

# The poison sweeps run each sample some 250 times, so they take only a few of each entry.
coverage: $(VENV)/has-test
	$(SWEEP) vmap 'vmap(grad)' backward modules autocast 'autocast(grad)' $(ARGS)
	$(if $(filter-out cpu,$(DEVICE)),$(SWEEP) waits $(ARGS))
	$(SWEEP) poison 'poison(layers)' --limit 4 $(ARGS)

derivatives: $(VENV)/has-test
	$(SWEEP) derivatives outer $(ARGS)

architectures: $(VENV)/has-test
	PYTHONPATH=. $(BIN)/python tests/sweeps/architectures.py $(ARGS)

programs: $(VENV)/has-test
	PYTHONPATH=.:tests $(BIN)/python -m programs $(SEEDS)
	PYTHONPATH=.:tests $(BIN)/python -m stateful_programs $(SEEDS)
	PYTHONPATH=.:tests $(BIN)/python -m fused_programs $(SEEDS)

language: $(VENV)/has-test
	PYTHONPATH=.:tests $(BIN)/python -m language $(ARGS)

# BackPACK asks for torchvision, which it does not use here, and which may not fit this torch.
bench: $(VENV)/has-bench
	$(BIN)/python -m pip install --quiet --no-deps backpack-for-pytorch
	mkdir -p build
	$(BIN)/python benchmarks/run.py --device $(DEVICE) --chart build/bench-$(DEVICE).png $(ARGS)

# Python itself is not instrumented, so the runtime must be preloaded, and libstdc++ with it for
# the runtime to find `__cxa_throw`. Python and torch never free everything, so leaks are not
# sought. A report ends the process, so pytest must leave the file descriptors alone to show it.
SANITIZED = \
	TORCHEXT_CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1" \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 CXX="$(CXX)"

sanitize: $(VENV)/has-test
	$(SANITIZED) $(BIN)/python -m torchext.build
	$(SANITIZED) $(BIN)/python -m pytest -n 2 --capture=sys $(ARGS)

clean:
	rm -rf .venv-* build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find torchext tests examples benchmarks -name __pycache__ -prune -exec rm -rf {} +

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	touch $@

# torch is pinned in every install, so that no other package can bring in a different one.
$(VENV)/has-%: pyproject.toml setup.py $(VENV)/created
	$(BIN)/python -m pip install "torch==$(TORCH)" --editable ".[$*]"
	touch $@
