# The fuzz targets, with libFuzzer. The flags are those that `cargo fuzz` would pass, so it need not be installed.

CI_BUILDS += fuzz-briefly

FUZZ_DIR := $(TARGET_DIR)/fuzz
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard tools/fuzz/fuzz_targets/*.rs)))
FUZZ_SECONDS ?= 60
FUZZ_LIMIT = -max_total_time=$(FUZZ_SECONDS)
FUZZ_COVERAGE := level=4 inline-8bit-counters pc-table trace-compares

.PHONY: fuzz-targets fuzz fuzz-briefly

fuzz-targets:
	cp Cargo.lock tools/fuzz/
	RUSTFLAGS='-Cpasses=sancov-module $(FUZZ_COVERAGE:%=-Cllvm-args=-sanitizer-coverage-%)' \
	  $(CARGO) build --manifest-path tools/fuzz/Cargo.toml --target $(HOST_TUPLE) --target-dir $(FUZZ_DIR)

fuzz: fuzz-targets ## Run each fuzz target for a minute (FUZZ_SECONDS, FUZZ_TARGETS)
	for name in $(FUZZ_TARGETS); do \
	  corpus=$$(mktemp -d $(FUZZ_DIR)/corpus.XXXXXX); \
	  $(FUZZ_DIR)/$(HOST_TUPLE)/debug/$$name $(FUZZ_LIMIT) -verbosity=0 -artifact_prefix=$(FUZZ_DIR)/$$name- \
	    "$$corpus" $$(find tools/fuzz/seeds -name $$name); \
	  rm -r "$$corpus"; \
	done

fuzz-briefly:
	@$(MAKE) fuzz FUZZ_LIMIT='-seed=1 -runs=10000'
