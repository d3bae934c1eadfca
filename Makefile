PYTHON ?= python3
BIN := .venv/bin
# Packages are installed uncompiled, which is quicker, so Python must be free to cache what is imported.
unexport PYTHONDONTWRITEBYTECODE
# The oldest toolchain supported. Stubs from a newer one refuse to load under an older protobuf or grpcio.
PROTO_TOOLS := grpcio-tools==1.66.2 protobuf==5.27.2
PROTOC = .venv-proto/bin/python -m grpc_tools.protoc -I proto --python_out=$(1) --pyi_out=$(1) proto/riffle/v1/*.proto

.PHONY: demo test check proto bench soak test-slow

demo: .venv/core
	$(BIN)/riffle demo

# More processes than cores, because many tests wait for servers.
test: .venv/dev tools
	$(BIN)/pytest -q -n 4 --dist worksteal

# Checks that take minutes or need system packages: Kubernetes, Slurm, systemd, a Ray cluster, packaging.
test-slow: .venv/dev tools
	$(BIN)/pytest -q -m slow $(ARGS)

soak: .venv/dev tools
	$(BIN)/python -m tests.promises.soak $(ARGS)

check: .venv/dev .venv-proto/ready
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && $(call PROTOC,$$fresh) && diff -r -x __init__.py -x __pycache__ $$fresh/riffle/v1 client/riffle/v1; \
	status=$$?; rm -r $$fresh; [ $$status = 0 ] || echo "The stubs do not match proto/. Run: make proto"; exit $$status

proto: .venv-proto/ready
	$(call PROTOC,client)

bench: .venv/dev tools
	$(BIN)/python -m benchmarks $(ARGS)

.venv/core: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

# torch comes first, or pip may choose a build with gigabytes of CUDA for the packages that need it.
.venv/dev: .venv/core
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

.venv-proto/ready:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install -q $(PROTO_TOOLS)
	touch $@

# Programs that the tests run. A test that lacks its program is skipped, and says so.
.PHONY: tools
tools: .venv/dev
	@BIN=$(BIN) sh tests/support/install-tools.sh
