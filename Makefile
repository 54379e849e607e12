# Each target builds what it needs under .venv, from nothing but Python and make.
#
#   make demo                    train a CNN on handwritten digits, on a GPU if there is one
#   make demo ARGS=--seed=1      ARGS goes to the example, or to pytest for `make test`
#   make demo EXAMPLE=finetune   fine-tune a pretrained DINOv2, which it downloads (88 MB)
#   make demo CUDA=              leave the CUDA libraries out, or name them: CUDA=cu12
#   make onednn-AVX2             test oneDNN on one instruction set, as `make test` does on each
#   make docs                    build the manual, which starts at build/site/index.html

PYTHON ?= python3
BIN := .venv/bin
EXAMPLE := digits

# The newest CUDA that the driver supports, as 13000 or 12080; empty where there is no driver.
DRIVER := $(shell $(PYTHON) -c 'from ctypes import *; version = c_int(); \
	CDLL("libcuda.so.1").cuDriverGetVersion(byref(version)); print(version.value)' 2>/dev/null)
CUDA := $(if $(filter 12%,$(DRIVER)),cu12,$(if $(filter-out 0 10% 11%,$(DRIVER)),cu13))

# The tests install cu13, whose files the cu12 wheels would overwrite.
DEMO_ENV := $(if $(filter cu12,$(CUDA)),.venv/cu12,.venv)

# oneDNN has other kernels, with other faults, for each instruction set. These are the ones that this
# processor has, from the highest. The whole suite runs on that, and oneDNN's tests on the rest.
FLAGS := $(shell grep -m 1 ^flags /proc/cpuinfo 2>/dev/null)
has = $(if $(filter $1,$(FLAGS)),$2)
ISAS := $(call has,amx_tile,AVX512_CORE_AMX) $(call has,avx512bw,AVX512_CORE) \
	$(call has,avx2,AVX2) $(call has,avx,AVX) $(call has,sse4_1,SSE41)
LOWER_ISAS := $(filter-out $(firstword $(ISAS)),$(ISAS))

.PHONY: demo test suite lint docs
.NOTPARALLEL:

demo: $(DEMO_ENV)/installed-examples+onednn$(addprefix +,$(CUDA))
	$(DEMO_ENV)/bin/python examples/$(EXAMPLE).py $(ARGS)

test: suite $(if $(ARGS),,$(addprefix onednn-,$(LOWER_ISAS)))

suite: .venv/installed-test
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

onednn-%: .venv/installed-test
	ONEDNN_MAX_CPU_ISA=$* $(BIN)/python -m pytest -n auto $(ARGS) tests/engines/test_onednn.py \
		tests/engines/test_onednn_geometry.py

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	find src \( -name '*.cu' -o -name '*.cuh' \) -exec $(BIN)/clang-format --dry-run --Werror {} +

# mkdocstrings looks for ruff on the PATH, to format signatures.
docs: .venv/installed-docs
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict

.venv/created .venv/cu12/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"anydnn needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@D)
	@touch $@

# A stamp's name lists its extras, joined by "+".
comma := ,
define install
	$(@D)/bin/python -m pip install --editable '.[$(subst +,$(comma),$*)]'
	@touch $@
endef

.venv/installed-%: pyproject.toml .venv/created
	$(install)

.venv/cu12/installed-%: pyproject.toml .venv/cu12/created
	$(install)
