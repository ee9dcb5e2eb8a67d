# `make help` lists the targets. Each file in tools/make/ adds targets of its own, and may extend these lists:
#
#   CHECK_TARGETS    run by `make check` and `make test`, with PROFILE=dev. They need no lab
#   TEST_TARGETS     run by `make test` after those
#   CI_TARGETS       run by `make ci` after those, with PROFILE=dev
#   CI_BUILDS        run beside those, at the lowest priority. Each has a build folder of its own, and times nothing
#   CI_LAST_TARGETS  run by `make ci` once both lists have ended
#   PACKAGES         Debian packages that the tests need
#   SHIPPED_CRATES   what `make build` compiles in the release profile

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DELETE_ON_ERROR:
.DEFAULT_GOAL := lib
MAKEFLAGS += --no-print-directory

CARGO ?= cargo
PROFILE ?= release
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
OUT := $(TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
UDAPL := $(OUT)/udapl
HOST_TUPLE = $(shell rustc --print host-tuple)

# Cargo picks the features of each dependency from the crates selected, and compiles it again for
# each new choice. So all calls in one profile select the same crates.
WORKSPACE := --workspace --features rdma,tokio
SHIPPED_CRATES := udapl-cli udapl-capi
SELECTION = $(if $(filter dev,$(PROFILE)),$(WORKSPACE) --all-targets,$(SHIPPED_CRATES:%=-p %) --features rdma)

BUILD_PACKAGES := build-essential cmake libclang-dev pkg-config libibverbs-dev libnl-3-dev libnl-route-3-dev
PACKAGES := shellcheck
CHECK_TARGETS := test-cargo test-loom
TEST_TARGETS :=
CI_TARGETS :=
CI_BUILDS :=
CI_LAST_TARGETS :=

include $(sort $(wildcard tools/make/*.mk))

LINT_TARGETS := lint-format lint-shell lint-clippy lint-doc
RUN_TIMED = MAKE='$(MAKE) PROFILE=dev' tools/scripts/time-targets

.PHONY: help build demo check test lint ci build-packages packages test-cargo test-loom $(LINT_TARGETS)

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

build: build-packages ## Compile the command and the libraries (PROFILE=dev: the tests too)
	$(CARGO) build --profile $(PROFILE) $(SELECTION)

demo: build ## Measure and verify transfers over shared memory
	$(UDAPL) perf shm

check: packages ## Run the lints, and the tests that need no lab
	@$(RUN_TIMED) $(LINT_TARGETS) build $(CHECK_TARGETS)

test: packages ## Run the lints and all the tests, those in the RDMA lab included
	@$(RUN_TIMED) $(LINT_TARGETS) build $(CHECK_TARGETS) $(TEST_TARGETS)

lint: build-packages ## Check formatting, shell scripts, clippy and rustdoc
	@$(RUN_TIMED) $(LINT_TARGETS)

ci: packages ## Run the checks that `make test` leaves to CI
	@$(RUN_TIMED) --beside '$(CI_BUILDS)' $(CI_TARGETS) --then $(CI_LAST_TARGETS)

build-packages: ## Install the Debian packages that building with RDMA needs
	@tools/scripts/install-packages $(BUILD_PACKAGES)

packages:
	@tools/scripts/install-packages $(sort $(BUILD_PACKAGES) $(PACKAGES))

lint-format:
	$(CARGO) fmt --all --check

lint-shell:
	@tools/scripts/install-packages shellcheck
	tools/scripts/list-shell-scripts | xargs shellcheck --external-sources

lint-clippy: build-packages
	$(CARGO) clippy $(WORKSPACE) --all-targets -- -D warnings

lint-doc: build-packages
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc $(WORKSPACE) --no-deps

test-cargo: build-packages
	$(CARGO) test $(WORKSPACE) --no-fail-fast

test-loom:
	$(CARGO) test -p dat-core --features loom --lib loom_models
