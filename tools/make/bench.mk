# `make bench BENCH='--rounds 3 tcp'` passes options and filters; `udapl-bench --help` lists them.

# UCX from conda-forge is newer than Debian's: micromamba create -p $(UCX_HOME) -c conda-forge ucx=1.22
UCX_HOME ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/udapl-ucx
BENCH ?= --plots docs/performance
BENCH_PACKAGES := ucx-utils libfabric-bin perftest

ifneq ($(filter bench,$(MAKECMDGOALS)),)
SHIPPED_CRATES += udapl-bench
endif
TEST_TARGETS += $(TARGET_DIR)/bench-transfer

.PHONY: bench

bench: packages lib $(TARGET_DIR)/bench-transfer ## Compare with UCX, libfabric, perftest and the original uDAPL
	@tools/scripts/install-packages $(BENCH_PACKAGES)
	$(OUT)/udapl-bench --udapl $(UDAPL) --library $(LIB_DIR) \
	  --transfer $(TARGET_DIR)/bench-transfer --json $(TARGET_DIR)/bench.json \
	  --ucx $(or $(wildcard $(UCX_HOME)/bin/ucx_perftest),ucx_perftest) $(BENCH)

$(TARGET_DIR)/bench-transfer: tools/bench/transfer.c
	$(CC) -O2 -Wall -Wextra -Werror -o $@ $< -ldat2
