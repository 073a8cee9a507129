PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
SIDE_BY_SIDE := tests/tools/side-by-side
OLD_RAYS := 2.9.3 2.46.0 2.52.1 2.56.0
CLUSTERS := tests/ray/test_ray_cluster.py tests/ray/test_ray_stop.py
FAULTS := $(patsubst %,tests/ray/test_%.py,durable operator_tools ray_healing ray_workers readiness) \
  tests/contract/test_walkthrough.py
STEPS ?= 2000
SEED ?= 1
MINUTES ?= 60
KILLS ?= 50
EXAMPLES ?= 10000

.PHONY: help install run stop test test-ray test-plain quick test-clusters test-ray-faults test-workloads test-old-rays test-deployment compare chaos chaos-ray chaos-gcs fuzz lint format bench generated clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nodectl needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[ray]'
	@touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[$*]'
	@touch $@

# Old releases of Ray need pkg_resources, and a click from their own time.
.venv-ray-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) 'ray[default]==$*' 'setuptools<80' 'click<8.2'
	@touch $@

install: $(VENV)/installed ## Install nodectl and Ray into .venv

run: install ## Start a local Ray node and run a task on it
	$(BIN)/nodectl start
	@$(BIN)/python -c 'import ray; ray.init(logging_level="ERROR"); print(ray.get(ray.remote(lambda: "A task ran on the node.").remote()))'
	@echo 'For `nodectl` and `python` in this shell: source $(BIN)/activate. Or just: make stop'

stop: install ## Stop that node
	$(BIN)/nodectl stop

# In several runs side by side, since most of a test's time is spent waiting.
test: $(VENV)/installed-test ## Run the tests, in namespaces of their own, without the long suites below
	@$(MAKE) --no-print-directory --jobs=2 --keep-going test-ray test-plain

test-ray: $(VENV)/installed-test
	$(BIN)/python -m pytest --quiet -m ray $(CLUSTERS:%=--ignore=%) $(FAULTS:%=--ignore=%) $(ARGS)

test-plain: $(VENV)/installed-test
	$(SIDE_BY_SIDE) 2 $(BIN)/python -m pytest --quiet -m 'not ray and not workloads' $(ARGS)

quick: $(VENV)/installed-test ## Run the tests that need no Ray and take no long time
	$(SIDE_BY_SIDE) 2 $(BIN)/python -m pytest --quiet -m 'not ray and not workloads and not slow' $(ARGS)

test-clusters: $(VENV)/installed-test ## Test with clusters of several Ray nodes
	$(BIN)/python -m pytest --quiet $(CLUSTERS) $(ARGS)

test-ray-faults: $(VENV)/installed-test ## Test Ray's heals, deaths and hangs, durable heads, and the walkthrough
	$(BIN)/python -m pytest --quiet -m ray $(FAULTS) $(ARGS)

test-workloads: $(VENV)/installed-test $(VENV)/installed-workloads ## Test with Tune, Train, Serve and Data
	$(BIN)/python -m pytest --quiet -m workloads $(ARGS)

test-old-rays: $(VENV)/installed-test $(OLD_RAYS:%=.venv-ray-%/installed) ## Test with older releases of Ray
	for release in $(OLD_RAYS); do \
	  TEST_RAY_BIN=$(CURDIR)/.venv-ray-$$release/bin $(BIN)/python -m pytest -m release $(ARGS) || exit; \
	done

.container-root/.built: tests/tools/make-root
	tests/tools/make-root $(@D)

.venv-image/environment.json: tests/tools/make-image config/Dockerfile constraints.txt $(shell find supervisor -name '*.py')
	tests/tools/make-image $(@D)

test-deployment: $(VENV)/installed-test .container-root/.built .venv-image/environment.json ## Test under runc, a booted systemd, User-Mode Linux and `ray up` (as root)
	$(BIN)/python -m pytest --quiet tests/deployment/booted $(ARGS)

OTHER_PYTEST = $(<D)/bin/python -m pytest --quiet -p no:cacheprovider
RAY_SAMPLE := tests/deployment/test_container.py tests/node/test_batch_jobs.py -m ray -k 'runs_a_task or slurm'

.PHONY: test-installs test-conda test-conda-all test-conda-ray test-lowest
test-installs: test-conda test-lowest test-conda-ray ## Test on conda-forge's Pythons, and with the lowest versions allowed

# The tests of what leans most on the interpreter's build: system calls, signals, forks and imports.
NEAR_THE_KERNEL := install lacking_hosts logs stacks start stop survival text

test-conda: .venv-conda/installed
	$(OTHER_PYTEST) -m 'not ray and not workloads and not slow' $(wildcard $(NEAR_THE_KERNEL:%=tests/*/test_%.py)) $(ARGS)

# Release 0.1.0 does not start on conda's Pythons, and test_release.py runs it.
test-conda-all: .venv-conda/installed ## Run every test that needs no Ray on conda's Python
	$(OTHER_PYTEST) -m 'not ray and not workloads' --ignore=tests/contract/test_release.py \
	  --ignore=tests/faults/test_chaos.py $(ARGS)

test-conda-ray: .venv-conda-ray/installed
	$(OTHER_PYTEST) $(RAY_SAMPLE)

# The tests of those parts that use a dependency. The processes below the daemon use none.
WITH_DEPENDENCIES := accelerators alerts api config examples install interface monitoring \
  preemption probes ray_backend ray_rules text

test-lowest: .venv-lowest/installed
	$(OTHER_PYTEST) -m 'not ray and not workloads and not slow' $(wildcard $(WITH_DEPENDENCIES:%=tests/*/test_%.py)) $(ARGS)
	TEST_RAY_BIN=$(abspath $(BIN)) $(OTHER_PYTEST) tests/node/test_batch_jobs.py -m ray

# Ray lags behind the newest Python. So this environment borrows the `ray` command, as the lowest does.
.venv-conda/installed: $(VENV)/installed
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python pip
	$(@D)/bin/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[test]'
	ln -sf $(addprefix $(abspath $(BIN))/,ray serve py-spy) $(@D)/bin
	@touch $@

.venv-conda-ray/installed: pyproject.toml constraints.txt
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=3.14 pip
	$(@D)/bin/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[ray,test]'
	@touch $@

# Each dependency at its minimum. Installing nodectl beside them must change nothing.
.venv-lowest/installed: $(VENV)/installed
	$(PYTHON) -m venv --clear $(@D)
	sed -n 's/^  "\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml >$(@D)/lowest.txt
	$(@D)/bin/python $(PIP_INSTALL) --requirement $(@D)/lowest.txt
	$(@D)/bin/python -m pip freeze >$(@D)/before.txt
	$(@D)/bin/python $(PIP_INSTALL) --editable .
	$(@D)/bin/python -m pip freeze --exclude-editable | diff $(@D)/before.txt -
	$(@D)/bin/python $(PIP_INSTALL) --constraint $(@D)/lowest.txt --editable '.[test]' \
	  "$$(sed -n 's/^grpcio==/grpcio-health-checking==/p' $(@D)/lowest.txt)"
	ln -sf $(addprefix $(abspath $(BIN))/,ray serve py-spy) $(@D)/bin
	@touch $@

chaos: $(VENV)/installed-test ## Random requests, kills, freezes and shortages: make chaos STEPS=2000 SEED=1
	CHAOS_STEPS=$(STEPS) CHAOS_SEED=$(SEED) $(BIN)/python -m pytest --timeout=0 -s tests/faults/test_chaos.py

COMPARE := PYTHONPATH=tests:tests/support $(BIN)/python -m compare

compare: $(VENV)/installed-workloads ## Disturb real work under plain Ray and under nodectl (as root)
	$(COMPARE) $(ARGS)

chaos-ray: $(VENV)/installed-workloads ## Disturb real work at random (as root): make chaos-ray MINUTES=60 SEED=1
	$(COMPARE) --chaos=$(MINUTES) --seed=$(SEED) $(ARGS)

chaos-gcs: $(VENV)/installed-workloads ## Kill a durable head's GCS under real work (as root): make chaos-gcs KILLS=50
	$(COMPARE) --kill-gcs=$(KILLS) --seed=$(SEED)

fuzz: $(VENV)/installed-test ## Give random input to the readers of messages and logs
	FUZZ_EXAMPLES=$(EXAMPLES) $(BIN)/python -m pytest --timeout=0 tests/unit/test_fuzz.py

lint: $(VENV)/installed-lint ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-lint ## Format the code
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .

bench: $(VENV)/installed-bench $(VENV)/installed-workloads ## Measure nodectl against its peers
	tests/tools/isolate $(BIN)/python benchmarks/run.py $(ARGS)

generated: $(VENV)/installed-test ## Write the systemd units and the state diagram from the source
	$(BIN)/python -m nodectl.control.unit systemd
	$(BIN)/python tests/support/diagram.py

clean: ## Remove what the other targets made
	rm -rf .container-root .venv .venv-* .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
