PYTHON ?= python3
VENV ?= .venv
ECOSYSTEM_VENV ?= .venv-ecosystem
PEERS_VENV ?= .venv-peers
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint soak bench programs test-s3 test-ecosystem test-wheel test-lower-bounds wheel test-tensorflows

# uv installs the same packages as pip, several times faster.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/%.installed: setup.cfg | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[$*]'
	touch $@

demo: $(VENV)/demo.installed
	$(BIN)/materialize demo

# Every worker imports the package, so it is compiled first, even where Python writes no bytecode.
test: $(VENV)/test.installed
	$(BIN)/python -m compileall -q materialize
	$(BIN)/python -m pytest -q -n 2 -m 'not slow'

test-slow: $(VENV)/test.installed
	$(BIN)/python -m compileall -q materialize
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# MinIO is a real S3 server, and rclone a peer in the benchmarks. It takes micromamba to get them.
programs: .programs/bin/minio
.programs/bin/minio:
	micromamba create --yes --quiet --prefix $(CURDIR)/.programs --override-channels \
		--channel conda-forge minio-server rclone

test-s3: $(VENV)/test.installed programs
	$(BIN)/python -m tests.bucket.namespace $(BIN)/python -m pytest -q tests/bucket/s3/check_*.py

soak: $(VENV)/test.installed
	SOAK=1 $(BIN)/python -m pytest -q -n 2 --timeout 0 tests/faults \
		tests/sampling/test_permutation.py tests/bucket/test_streams.py

bench: $(VENV)/bench.installed $(VENV)/demo.installed $(PEERS_VENV)/installed programs
	$(BIN)/python -m compileall -q materialize
	ECOSYSTEM_PYTHON=$(abspath $(ECOSYSTEM_VENV))/bin/python \
		PEERS_PYTHON=$(abspath $(PEERS_VENV))/bin/python $(BIN)/python -m benchmarks $(ONLY)

# Other people's libraries take 9 GB, so they have an environment of their own.
$(ECOSYSTEM_VENV)/installed: setup.cfg | $(BIN)/uv
	$(PYTHON) -m venv $(ECOSYSTEM_VENV)
	$(ECOSYSTEM_VENV)/bin/python -m pip install --quiet --no-compile torch==2.14.1 torchvision==0.29.1
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(ECOSYSTEM_VENV)/bin/python \
		--editable '.[ecosystem]'
	touch $@

# Other loaders pin older libraries, so they go on top of that environment without their pins.
# FFCV is compiled against Debian's libopencv-dev and libturbojpeg0-dev, which pkg-config finds.
$(PEERS_VENV)/installed: $(ECOSYSTEM_VENV)/installed
	$(PYTHON) -m venv --without-pip $(PEERS_VENV)
	echo $(abspath $(ECOSYSTEM_VENV))/lib/*/site-packages \
		> $$(echo $(PEERS_VENV)/lib/*/site-packages)/ecosystem.pth
	$(BIN)/uv pip install --quiet --python $(PEERS_VENV)/bin/python --no-deps \
		webdataset braceexpand ffcv assertpy fastargs pytorch-pfn-extras terminaltables \
		mosaicml-streaming brotli catalogue cramjam python-snappy zstd
	touch $@

# A pretrained encoder of 47 MB, from Hugging Face. The tests themselves use no network.
ENCODER := $(ECOSYSTEM_VENV)/resnet18/model.safetensors
$(ENCODER): | $(ECOSYSTEM_VENV)/installed
	$(ECOSYSTEM_VENV)/bin/hf download timm/resnet18.a1_in1k $(@F) --local-dir $(@D)

test-ecosystem: $(ECOSYSTEM_VENV)/installed $(ENCODER) programs
	$(ECOSYSTEM_VENV)/bin/python -m pytest -q -n 2 tests/ecosystem

# The main job, from a wheel of the working tree, with nothing installed that it does not require.
# Then the key's tests: a key is made from Python's own insides, and must be the same on each.
OLDEST_PYTHON := 3.10
NEWEST_PYTHON := 3.14
KEY_TESTS := tests/keys $(addprefix tests/release/test_,pins.py format_2.py release_0_2.py) -k 'key or hit'
test-wheel: test-wheel-$(OLDEST_PYTHON) test-wheel-$(NEWEST_PYTHON) test-lower-bounds

wheel: | $(BIN)/uv
	$(BIN)/uv build --quiet --clear --python $(BIN)/python --out-dir dist

test-wheel-%: wheel
	UV=$(BIN)/uv .ci/new-venv $* .venv-wheel
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-wheel dist/*.whl
	$(MAIN_JOB)
	$(BIN)/uv pip install --quiet --python .venv-wheel -r setup.cfg --extra test-keys
	.venv-wheel/bin/python -m pytest -q -n 2 $(KEY_TESTS)

test-lower-bounds: wheel
	UV=$(BIN)/uv .ci/new-venv $(OLDEST_PYTHON) .venv-wheel
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-wheel dist/*.whl \
		--resolution lowest-direct -r setup.cfg --extra dask --extra remote --extra s3 --extra demo
	$(MAIN_JOB) --extras

MAIN_JOB = mkdir .venv-wheel/job && cd .venv-wheel/job && \
	env -u PYTHONPATH MATERIALIZE_CACHE_DIR=caches \
	$(CURDIR)/.venv-wheel/bin/python $(CURDIR)/tests/wheel/main_job.py

# Kaggle's TensorFlow, and the oldest that is supported. Each gets an environment of its own.
test-tensorflows: test-tensorflow-2.20 test-tensorflow-2.16

test-tensorflow-%: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) .venv-$*
	echo "tensorflow; python_version < '0'" > .venv-$*/no-tensorflow.txt
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv-$*/bin/python \
		--overrides .venv-$*/no-tensorflow.txt --editable '.[test]' 'tensorflow-cpu==$*.*'
	.venv-$*/bin/python -m pytest -q -n 2

.NOTPARALLEL:
.PRECIOUS: $(VENV)/%.installed
