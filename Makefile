PYTHON ?= python3
BIN := .venv/bin
TORCH := 2.13.0
CUDA_TORCH := 2.14.1
# Real GPUs take one test at a time. Without any, each test has stand-ins of its own.
# Its 16 nodes would slow the jobs of other tests unevenly.
CROWDED := tests/nodes/test_sixteen_nodes.py
ON_GPUS := PATH="$(CURDIR)/.venv-cuda/bin:$$PATH" $(if $(wildcard /dev/nvidiactl),pytest,tests/vgpu/vgpu -n 3 pytest -n 3 --dist loadgroup)

# Modules are compiled as they are first used, and the tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-cuda demos-cuda lint soak bench scorecard versions hardware hardware-wheels

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt torch==$(TORCH) --editable '.[dev]'
	touch $@

.venv-cuda/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet --no-compile --constraint constraints.txt torch==$(CUDA_TORCH) --editable '.[dev-cuda]'
	.venv-cuda/bin/python -c 'import torch._dynamo'
	touch $@

demo: .venv/ready
	$(BIN)/ddptop demo

test: .venv/ready
	$(BIN)/pytest --numprocesses 4 --dist loadgroup --ignore $(CROWDED)
	$(BIN)/pytest $(CROWDED)

test-fast: .venv/ready
	$(BIN)/pytest --numprocesses auto --quiet tests/model tests/findings --ignore tests/findings/test_demos.py

test-cuda: .venv-cuda/ready
	$(ON_GPUS) tests/cuda tests/vgpu

demos-cuda: .venv-cuda/ready
	TEST_SOAK=1 $(ON_GPUS) tests/cuda/test_cuda_demos.py -n 0

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/ready
	$(BIN)/pip install --quiet --constraint constraints.txt trl
	TEST_SOAK=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# Each runs whether or not the one before met its targets.
bench: .venv/ready .venv-cuda/ready
	status=0; for name in overhead hooks modules collector hung_job screen_speed many_ranks long_run html_report gate; do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; PATH="$(CURDIR)/.venv-cuda/bin:$$PATH" tests/vgpu/vgpu -n 2 python benchmarks/hooks.py fsdp2 nccl_all_reduce || status=1; \
	PATH="$(CURDIR)/.venv-cuda/bin:$$PATH" tests/vgpu/vgpu ddptop run --no-tui -- python benchmarks/gpu_looks.py || status=1; exit $$status

scorecard: .venv/ready
	$(BIN)/python benchmarks/scorecard.py --repeat 3
	$(BIN)/python benchmarks/fixes.py

versions:
	benchmarks/versions.sh

# For a machine with one real GPU, its own torch and no network. PARTS picks from: idle busy waste memory hangs compile overhead.
hardware:
	test ! -d .wheels || $(PYTHON) -m pip install --quiet --no-index --no-deps --target .hardware .wheels/*.whl
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/.hardware" PATH="$(CURDIR)/.hardware/bin:$$PATH" \
		$(PYTHON) benchmarks/hardware.py $(PARTS) --out $(or $(OUT),hardware-results)

# Run this where there is a network, and take .wheels along. numpy is left to the machine's own torch.
hardware-wheels:
	$(PYTHON) -m pip download --quiet --dest .wheels --only-binary=:all: --python-version $(or $(FOR_PYTHON),3.12) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --platform manylinux1_x86_64 \
		--constraint constraints.txt jinja2 msgspec nvidia-ml-py psutil py-spy textual
