# Each target sets up what it needs: Python packages in .venv, and the C++ build in build/.
#
#   make demo     run a pretrained model through warpfit; ARGS="photo.jpg" takes your own picture
#   make test     run the C++ and Python tests; ARGS="-k window" goes to pytest
#   make build    build the Python module and the emulator, and make `import warpfit` work in .venv
#   make module   the same without the emulator, so that GoogleTest is not needed
#   make lint     check format, lint and types
#   make format   apply the formatters
#   make wheel    build a wheel in dist/
#   make dist     build the sdist and a wheel from it, and check both
#   make windows  cross-compile the C++ library with MinGW, unoptimised, and link a program to it

PYTHON ?= python3
# The release of PyTorch for a new .venv. One that is there already is kept.
TORCH_VERSION ?= 2.11.0
WERROR ?= OFF
MINGW ?= x86_64-w64-mingw32-g++-posix

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CCACHE_BASEDIR := $(CURDIR)
# Containers often set this. Without bytecode, each process that a test starts spends seconds compiling PyTorch.
unexport PYTHONDONTWRITEBYTECODE

INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
LOCK := $(if $(shell command -v flock),flock build/.lock)
MODULE := _native.abi3.so
# The oldest releases that warpfit accepts, and that it trusts with wgmma.
OLD_NVRTCS := build/nvrtc-12.1.105 build/nvrtc-12.4.127
CXX_FILES = $(shell find $(wildcard include src kernels python tests examples benchmarks) \
                         -name '*.[ch]pp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test build module lint format wheel dist windows compiler googletest
.NOTPARALLEL:

demo: module .venv/.installed-demo
	$(BIN)/python examples/dinov2.py $(ARGS)

test: build .venv/.installed-test $(OLD_NVRTCS)
	$(call compile,ON,all)
	$(BIN)/ctest --test-dir build --output-on-failure --no-tests=error
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

build: compiler googletest .venv/.installed-build $(BIN)/warpfit
	$(call compile,ON,_native warpfit_emulator)

module: compiler .venv/.installed-build $(BIN)/warpfit
	$(call compile,OFF,_native)

lint: build .venv/.installed-lint .venv/.installed-test
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -n 1 -P "$$(nproc)" $(BIN)/clang-tidy --quiet -p build

format: .venv/.installed-lint
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

wheel: compiler $(BIN)/uv
	$(BIN)/uv build --wheel --python $(BIN)/python

dist: compiler $(BIN)/uv
	$(BIN)/uv build --python $(BIN)/python
	$(BIN)/uv tool run --python $(BIN)/python twine check --strict dist/*

windows: .venv/.installed-build
	@command -v $(MINGW) >/dev/null || { \
	  echo "This needs MinGW. On Debian or Ubuntu: apt-get install g++-mingw-w64-x86-64-posix" >&2; exit 1; }
	$(BIN)/cmake -S . -B build/windows -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
	  -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DCMAKE_CXX_COMPILER=$(MINGW) -DCMAKE_BUILD_TYPE=None \
	  -DPython_EXECUTABLE=$(BIN)/python -DWARPFIT_WERROR=$(WERROR) >/dev/null
	$(BIN)/cmake --build build/windows
	$(MINGW) -std=c++20 -Iinclude tests/cpp/consumer/main.cpp -o build/windows/consumer.exe -static \
	  -Wl,--whole-archive build/windows/libwarpfit.a -Wl,--no-whole-archive

# $(call compile,WITH_TESTS,TARGETS). The module is renamed into place, because a running process may have it loaded.
define compile
@mkdir -p build
@$(LOCK) sh -ec '\
  $(BIN)/cmake -S . -B build -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
    -DPython_EXECUTABLE=$(BIN)/python -DWARPFIT_PYTHON=ON -DWARPFIT_TESTS=$(1) -DWARPFIT_WERROR=$(WERROR) \
    -DCMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache) >/dev/null; \
  $(BIN)/cmake --build build --target $(2); \
  cmp -s build/$(MODULE) python/warpfit/$(MODULE) || \
    { cp build/$(MODULE) build/$(MODULE).new; mv build/$(MODULE).new python/warpfit/$(MODULE); }'
endef

compiler:
	@echo '#include <span>' | $(CXX) -std=c++20 -x c++ -E - >/dev/null 2>&1 || { \
	  echo "warpfit needs a C++20 compiler, and '$(CXX)' is missing or too old." \
	       "On Debian or Ubuntu: apt-get install g++" >&2; exit 1; }

googletest:
	@echo '#include <gmock/gmock.h>' | $(CXX) -std=c++20 -x c++ -E - >/dev/null 2>&1 || { \
	  echo "The tests need GoogleTest. On Debian or Ubuntu: apt-get install libgtest-dev libgmock-dev" >&2; exit 1; }

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || { \
	  echo "warpfit needs Python 3.10 or newer. Name one with: make PYTHON=python3.12 ..." >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# The package's dependencies, and one of the groups in pyproject.toml.
.venv/.installed-%: pyproject.toml | $(BIN)/uv
	@echo "Installing the $* dependencies in .venv"
	@torch=$$($(BIN)/python -c 'import importlib.metadata as m; print(m.version("torch"))' 2>/dev/null); \
	  $(INSTALL) --requirements pyproject.toml --group $* "torch==$${torch:-$(TORCH_VERSION)}"
	@touch $@

# The package is used in place, so that an edit to a Python file needs no build.
$(BIN)/warpfit: | $(BIN)/uv
	@echo $(CURDIR)/python >"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/warpfit.pth"
	@printf '#!/bin/sh\nexec %s -m warpfit "$$@"\n' $(BIN)/python >$@
	@chmod +x $@

build/nvrtc-%: | $(BIN)/uv
	$(INSTALL) --target $@ nvidia-cuda-nvrtc-cu12==$* || { \
	  rm -rf $@; echo "NVRTC $* could not be installed, so its tests will be skipped."; }
