PYTHON ?= python3
BIN := .venv/bin

# There is a worker for each core, so the libraries' own thread pools would only fight. Ours has
# two threads, so that every test runs its chunks side by side.
PYTEST := GRADATIM_NUM_THREADS=2 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 \
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-full test-lowest api fuzz docs lint

demo: .venv/with-examples
	$(BIN)/python -m gradatim.examples.burgers --out out

test: .venv/with-test
	$(PYTEST)

# Each operator with every combination of mode, precision, frozen inputs and shapes.
test-full: .venv/with-test
	$(PYTEST) --full

# The lowest versions that pyproject.toml allows, on tests that need neither PyTorch nor JAX.
LOWEST := .venv/lowest/bin/python
SAMPLE := test_importing test_tree test_users_text core/test_tensor export/test_onnx \
	export/test_onnx_edges \
	compiler/test_disk_cache compiler/test_program compiler/test_special_math compiler/test_threads \
	ops/test_arranging ops/test_elementwise ops/test_fourier ops/test_values linalg/test_inputs \
	func/test_mapping io/test_resuming static/test_files tracing/test_arguments
test-lowest: | $(BIN)/python
	$(PYTHON) -m venv --clear .venv/lowest
	$(LOWEST) -m pip install --quiet --editable . $$($(LOWEST) tests/lowest_versions.py onnx onnxruntime) \
		mpmath pytest sympy
	$(LOWEST) -m pytest -q $(addprefix tests/,$(addsuffix .py,$(SAMPLE)))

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

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each stamp says that one extra is installed.
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
