PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

# There is a worker for each core, so the libraries' own thread pools would only fight. Ours has
# two threads, so that every test runs its chunks side by side.
PYTEST := GRADATIM_NUM_THREADS=2 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 \
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-full api fuzz docs site lint
.PHONY: test-newest test-lowest test-aarch64 test-m1 test-windows

demo: .venv/with-examples
	$(BIN)/python -m gradatim.examples.burgers --out out

test: .venv/with-test
	$(PYTEST)

# Each operator with every combination of mode, precision, frozen inputs and shapes.
test-full: .venv/with-test
	$(PYTEST) --full

# Other Pythons and platforms, on tests that need neither PyTorch nor JAX (docs/platforms.md).
PYTHONS ?= 3.11 3.12 3.13 3.14
EMULATED := compiler/test_disk_cache compiler/test_program compiler/test_threads \
	io/test_kept_states io/test_resuming
NATIVE := $(EMULATED) test_importing test_tree test_users_text core/test_tensor \
	compiler/test_special_math export/test_onnx export/test_onnx_edges func/test_mapping \
	linalg/test_inputs ops/test_arranging ops/test_elementwise ops/test_fourier ops/test_values \
	solvers/test_odeint sparse/test_derivatives static/test_files \
	tracing/test_arguments tracing/test_reads tracing/test_sizes
on = PATH="$(CURDIR)/$(BIN):$$PATH" tests/on_platform.sh $(1) $(or $(TESTS),$(2:%=tests/%.py))

test-newest: .venv/with-platforms
	for version in $(PYTHONS); do $(call on,native $$version highest,$(NATIVE)) || exit; done

test-lowest: .venv/with-platforms
	for version in $(PYTHONS); do $(call on,native $$version lowest-direct,$(NATIVE)) || exit; done

test-aarch64 test-m1 test-windows: test-%: .venv/with-platforms
	$(call on,$* 3.12 highest,$(EMULATED))

# The snapshot of public names and signatures, tests/public_api.txt.
api: .venv/with-test
	$(BIN)/python tests/public_api.py

# Random programs and damaged files. It logs to out/, and resumes from there.
PROGRAMS ?= 100000
FILES ?= 20000
fuzz: .venv/with-test
	$(BIN)/python tests/long_run.py checkpoints --count $(FILES)
	$(BIN)/python tests/long_run.py saved-programs --count $(FILES)
	$(BIN)/python tests/long_run.py programs --count $(PROGRAMS)

# The tables in docs/operators.md.
docs: .venv/with-test
	PYTHONPATH=tests $(BIN)/python -m operator_table._manual

# The manual as a site, with search and a reference, in out/site/.
site: .venv/with-site
	$(BIN)/python -m mkdocs build

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# Each stamp says that one extra is installed.
.venv/with-%: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
