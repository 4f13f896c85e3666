# Every target sets up what it needs in .venv. `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# CUTLASS is installed without its Python dependencies, which pip would keep reporting.
PIP := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.NOTPARALLEL:
.PRECIOUS: $(VENV)/.with-% $(VENV)/.tools-%

# With no GPU to run them, the CUDA kernels and CUDA torch only cost time. QKERNELS_CUDA=1 builds them anyway.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
DIST_CUDA := $(QKERNELS_CUDA)
ifeq ($(GPU),)
export QKERNELS_CUDA ?= 0
endif

CXX_FILES = $(shell find $(wildcard csrc tests examples benchmarks) -type f \
	\( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \))
# torch has ninja print whole command lines; keep the count and the file.
COMPILE = "$(BIN)/python" setup.py --quiet build_ext --inplace 2>&1 \
	| sed -uE 's|^(\[[0-9/]+\]) .* -c .*/(csrc/[^ ]+) -o .*|\1 \2|'

.PHONY: help build test test-slow gpu-check gpu-check-wheels checkpoints vllm-check compare-llama-cpp compare-accuracy demo lint format dist clean

help: ## list the targets
	@sed -nE 's/^([a-z-]+):.*## (.*)/\1\t\2/p' Makefile | expand -t 20

$(VENV)/.torch:
	$(PYTHON) -m venv "$(VENV)"
	@echo "Installing torch in $(VENV)"
	@$(if $(GPU),,$(PIP) 'torch==2.13.0+cpu' 2>/dev/null ||) $(PIP) 'torch>=2.10'
	@$(PIP) 'setuptools>=77' ninja numpy
	@# Only its headers are used.
	@$(PIP) --no-deps nvidia-cutlass==4.2.0.0
	@touch $@

# The package, installed in place with one of pyproject.toml's extras.
$(VENV)/.with-%: pyproject.toml | build
	@echo "Installing qkernels[$*] in $(VENV)"
	@$(PIP) --no-build-isolation -e '.[$*]'
	@touch $@

# One of pyproject.toml's dependency groups: tools that need no build.
$(VENV)/.tools-%: pyproject.toml $(VENV)/.torch
	@$(PIP) 'pip>=25.1'
	@$(PIP) --group $*
	@touch $@

build: $(VENV)/.torch ## compile qkernels._C in place; only what changed
	@$(COMPILE)

test: $(VENV)/.with-test ## run the tests
	"$(BIN)/python" -m pytest -n auto --maxprocesses 8 --dist loadfile -m 'not slow' $(ARGS)

test-slow: $(VENV)/.with-test-slow ## run the tests that take minutes or need more tools (see .ci/run)
	"$(BIN)/python" -m pytest -n auto --maxprocesses 8 --dist loadfile -m slow $(ARGS)

# It must work with no network, so it takes the Python at hand and not .venv.
gpu-check: ## on a GPU: build, test, sanitize and benchmark in under 8 minutes (docs/verification.md)
	@$(PYTHON) scripts/gpu_check.py $(if $(OUT),--out "$(OUT)") $(ARGS)

gpu-check-wheels: ## download to .wheels what gpu-check needs beyond a usual PyTorch machine
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest .wheels \
		nvidia-cutlass==4.2.0.0 gfloat array-api-compat more-itertools

checkpoints: ## have other tools write the tests' tiny checkpoints again (docs/interop.md)
	PYTHON="$(PYTHON)" scripts/checkpoints/write.sh

# Its own environment, because it pins other versions than the tests'. It needs no GPU.
$(VENV)/vllm/.installed: scripts/vllm_check/requirements.txt | $(VENV)/.torch
	$(PYTHON) -m venv "$(@D)"
	"$(@D)/bin/pip" install --quiet --no-compile torch==2.13.0 -r $<
	"$(@D)/bin/pip" install --quiet --no-compile --no-deps vllm==0.36.0
	@touch $@

vllm-check: $(VENV)/.with-models $(VENV)/vllm/.installed ## open exports with vLLM's own loader (docs/export.md)
	"$(BIN)/python" scripts/vllm_check/check.py "$(VENV)/vllm/bin/python" $(ARGS)

compare-llama-cpp: $(VENV)/.with-models $(VENV)/.tools-llama-cpp ## build llama.cpp, and race whole models (docs/performance.md)
	PATH="$(BIN):$$PATH" scripts/build-llama-cpp.sh build/llama.cpp
	"$(BIN)/python" -m benchmarks.llama_cpp $(ARGS)

demo: $(VENV)/.with-models ## quantize GPT-2 to W8A8 and int4_zp; print their perplexity, size and speed
	@"$(BIN)/python" examples/demo.py $(ARGS)

lint: $(VENV)/.tools-lint ## check style and types
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_FILES)
	"$(BIN)/mypy"

format: $(VENV)/.tools-lint ## fix style
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(CXX_FILES)

dist: $(VENV)/.tools-dist ## build the sdist and, from it, the wheel; audit both
	PATH="$(BIN):$$PATH" QKERNELS_CUDA=$(DIST_CUDA) scripts/dist.sh

clean: ## remove what was built, but not .venv
	rm -rf build dist qkernels/_C*.so

# Its own environment, for the same reason.
$(VENV)/llmcompressor/.installed: | $(VENV)/.torch
	$(PYTHON) -m venv "$(@D)"
	"$(@D)/bin/pip" install --quiet --no-compile torch==2.13.0 accelerate llmcompressor==0.15.0
	@touch $@

compare-accuracy: $(VENV)/.with-models $(VENV)/llmcompressor/.installed ## KL beside llm-compressor and GGUF (docs/accuracy.md)
	@$(PIP) gguf matplotlib
	OMP_NUM_THREADS=1 "$(BIN)/python" -m benchmarks.recipes --llmcompressor "$(VENV)/llmcompressor/bin/python" $(ARGS)
