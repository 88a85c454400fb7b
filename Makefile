PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv
# One more than two cores, because many of the full tests spend minutes waiting.
TEST_WORKERS ?= 3

.PHONY: demo test test-all test-lowest test-newest test-tools lint bench peers

demo: .venv/.installed
	@$(BIN)/python -m pixkiln.deployments.demo

# Needs no network, GPU, root or real data. Only one of these tests starts a server for Prefect.
test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not full"

# docs/contributing.md lists what this needs. tests/support/scheduling.py makes the groups.
test-all: .venv/.installed-dev
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest -n $(TEST_WORKERS) \
		--dist loadgroup --no-loadscope-reorder --durations 20

# The quick tests, in an environment of their own. The override keeps the test tools from raising a
# version: OpenCV asks for a newer numpy than pixkiln does.
test-lowest: RESOLUTION = lowest-direct
test-newest: RESOLUTION = highest
test-lowest test-newest: .tools/uv/.installed
	$(UV) venv --quiet --clear --python $(PYTHON) .tools/$@
	$(UV) pip compile --quiet --python .tools/$@ --resolution $(RESOLUTION) --only-binary :all: \
		--extra timm pyproject.toml > .tools/$@/versions.txt
	$(UV) pip install --quiet --python .tools/$@ --requirements .tools/$@/versions.txt \
		--overrides .tools/$@/versions.txt --editable '.[dev]'
	.tools/$@/bin/pytest -n 2 --dist worksteal -m "not full"

# Other people's tools, for the full tests. Their pins conflict with pixkiln's and with each other's.
test-tools: .tools/exporters/.installed .tools/label-studio/.installed

# Only for the accuracy benchmarks. These are compiled, because a peer's imports count as its time.
peers: .tools/anomalib/.installed .tools/autogluon/.installed .tools/timm/.installed

test-tools: PIP_FLAGS = --no-compile
.tools/anomalib/.installed: PACKAGES = 'anomalib~=2.9.0'
.tools/autogluon/.installed: PACKAGES = 'autogluon.multimodal~=1.6.3'
.tools/timm/.installed: PACKAGES = 'timm~=1.0.32'
.tools/exporters/.installed: PACKAGES = 'datasets~=5.2' 'datumaro~=1.13' 'webdataset~=1.0'
.tools/label-studio/.installed: PACKAGES = 'label-studio~=1.23.2'
.tools/uv/.installed: PACKAGES = uv
.tools/%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PIP_FLAGS) $(PACKAGES)
	@touch $@

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Half an hour or more. Leave the machine alone meanwhile.
bench: .venv/.installed-dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks.speed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pixkiln needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	@echo "Installing. torch is large, so the first time takes some minutes."
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.installed
