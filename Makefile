# Given on the command line, PYTHON also runs the GPU targets, as it is and with no install.
PYTHON ?= python3
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),.venv/bin/python,$(PYTHON))
GPU_NEEDS := $(if $(filter file,$(origin PYTHON)),install)
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
BIN := .venv/bin
# The tests compile kernels with the release that `evener setup` fetches for cards.
TRITON_RELEASE := $(shell awk -F'"' '/^TRITON_RELEASE/ {print $$2}' worker_svc/hardware/modules.py)
PROTOC := .build/protoc/bin/python
APPS := .build/apps
PROGRAMS := $(CURDIR)/.build/programs
# The files to make for those of these programs that are not on PATH.
missing = $(foreach name,$1,$(if $(shell command -v $(name)),,$(PROGRAMS)/bin/$(name)))
PROTOS := $(wildcard protos/evener/v1/*.proto)
generate = $(PROTOC) -m grpc_tools.protoc -Iprotos --python_out=$1 --pyi_out=$1 --grpc_python_out=$1 $(PROTOS)

# A file's tests share servers, so they stay in one process.
PARALLEL := -n auto --maxprocesses 4 --dist loadfile

# Tests that need no network and start no services.
QUICK := $(addprefix tests/, evener/planning evener/test_ggml.py planner_svc/cost planner_svc/hardware \
	gateway/engine gateway/scheduler gateway/cluster/test_state_machine.py \
	worker_svc/experts worker_svc/test_sampler.py device/test_families.py)

EXPERT_TESTS := tests/device/test_experts.py tests/device/test_staging.py

.PHONY: install run test test-quick test-install test-converter test-peer test-large
.PHONY: test-templates test-counts test-device test-gpu test-sanitizer
.PHONY: test-cuda12-build test-cuda13-build test-hip-build test-containers
.PHONY: test-apps test-browser test-programs test-recovery test-soak test-chaos test-cluster
.PHONY: lint protos check-protos bench bench-gpu

install: .venv/installed

# llama-cpp-python also builds llama.cpp's tools, unless it is told not to.
COMPILING_PIP := CMAKE_ARGS="'-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.venv/libraries-only.cmake' $$CMAKE_ARGS" $(BIN)/pip

# pip keeps a build of the same version, in the venv or in its cache, even if that lacks libmtmd.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	echo 'set(LLAMA_BUILD_COMMON OFF)' > .venv/libraries-only.cmake
	@echo "Installing. pip compiles ggml, libllama and libmtmd for this CPU, which takes 4 minutes on 2 cores."
	$(COMPILING_PIP) install -c constraints.txt -e '.[dev]'
	test -e .venv/lib/python*/site-packages/llama_cpp/lib/libmtmd.so || \
		$(COMPILING_PIP) install -c constraints.txt --no-cache-dir --force-reinstall --no-deps llama-cpp-python
	$(BIN)/pip install -q --no-deps triton==$(TRITON_RELEASE)
	touch $@

# With one more extra.
.venv/%-installed: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,$*]'
	touch $@

$(PROGRAMS)/bin/%:
	test -d $(PROGRAMS)/conda-meta || micromamba create -qy -p $(PROGRAMS)
	micromamba install -qy -p $(PROGRAMS) -c conda-forge $*

# Each app has an environment of its own. uv makes one in seconds, and can leave packages out.
$(APPS)/uv/bin/uv:
	$(PYTHON) -m venv $(APPS)/uv
	$(APPS)/uv/bin/pip install -q 'uv>=0.13,<1'

$(APPS)/%/installed: tests/apps/requirements/%.txt tests/apps/requirements/excludes.txt | $(APPS)/uv/bin/uv
	$(APPS)/uv/bin/uv venv -q --clear -p $(APPS)/uv/bin/python $(@D)
	$(APPS)/uv/bin/uv pip install -q -p $(@D) -r $< --excludes $(word 2,$^)
	touch $@

run: install
	@EVENER_EXIT_WITH=$$PPID exec $(BIN)/evener serve $(MODEL) --sample $(ARGS)

test: install
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-quick: install
	$(BIN)/pytest $(QUICK) $(ARGS)

test-install: install
	$(BIN)/pytest -m packaging $(ARGS)

test-converter test-peer: .venv/bench-installed
test-cluster: .venv/ray-installed
test-apps: $(APPS)/open-webui/installed $(APPS)/aider/installed
test-programs: $(call missing,grpcurl docker-compose)
test-containers: $(call missing,docker-compose)
test-apps test-browser test-chaos test-cluster test-converter test-counts test-peer test-programs test-recovery test-soak test-templates: test-%: install
	PATH="$$PATH:$(PROGRAMS)/bin" $(BIN)/pytest -m $* $(ARGS)

test-containers: install
	PATH="$$PATH:$(PROGRAMS)/bin" $(BIN)/pytest -m containers -s tests/e2e/test_containers.py $(ARGS)

test-large: install
	$(BIN)/pytest -m large -s $(ARGS)

# Each builds a module for real, with no card. The last two need root and debootstrap.
REAL_BUILD = $(BIN)/pytest -m builds -s tests/worker_svc/setup/test_real_builds.py $(ARGS) -k

test-cuda12-build: install
	$(REAL_BUILD) cuda12

# Debian sid has the newest glibc, and GCC 15 is the newest that CUDA 13.0 takes.
test-cuda13-build: install
	CUDAHOSTCXX=g++-15 .ci/in-debian sid "g++ g++-15" $(REAL_BUILD) cuda13

test-hip-build: install
	.ci/in-debian sid "g++ hipcc libhipblas-dev librocblas-dev" $(REAL_BUILD) hip

# The same suite twice: on lavapipe, a Vulkan driver that needs no GPU, and on this host's card.
test-device: install
	.ci/lavapipe $(BIN)/evener setup --backend vulkan
	.ci/lavapipe $(BIN)/pytest $(PARALLEL) -m device tests/device $(ARGS)

test-gpu: $(GPU_NEEDS)
	$(GPU_PYTHON) -m pytest -m device tests/device $(ARGS)

# compute-sanitizer comes with NVIDIA's CUDA toolkit.
test-sanitizer: $(GPU_NEEDS)
	TEST_DEVICE=$${TEST_DEVICE:-cuda:0} compute-sanitizer --error-exitcode 1 \
		$(GPU_PYTHON) -m pytest -m device $(EXPERT_TESTS) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Stubs from this older generator load on protobuf 5.29 and later. It needs an older protobuf than
# the services run on, so it has an environment of its own.
.build/protoc/installed:
	$(PYTHON) -m venv .build/protoc
	$(PROTOC) -m pip install -q grpcio-tools==1.71.0
	touch $@

protos: .build/protoc/installed
	$(call generate,.)

check-protos: .build/protoc/installed
	rm -rf .build/stubs && mkdir -p .build/stubs
	$(call generate,.build/stubs)
	diff -r -x __init__.py -x __pycache__ .build/stubs/evener/v1 evener/v1

bench: .venv/bench-installed
	$(BIN)/python -m bench $(NAME) $(ARGS)

bench-gpu: $(GPU_NEEDS)
	$(GPU_PYTHON) -m bench $(or $(NAME),gpu) $(ARGS)
