# `make bench BENCH='--rounds 3 tcp'` passes options and filters; `udapl-bench --help` lists them.

# conda-forge has newer peers than Debian: micromamba create -p $(UCX_HOME) -c conda-forge ucx=1.22 libfabric1
UCX_HOME ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/udapl-ucx
BENCH ?= --plots $(BENCH_DIR)
BENCH_DIR := $(TARGET_DIR)/bench
BENCH_PROGRAMS := $(addprefix $(BENCH_DIR)/,cost dat.so ucx.so fabric.so)
PYTHON_PEERS := $(BENCH_DIR)/python-peers
# What CI allows each side for a message on shm. The dev profile has more than twice the release's instructions.
INSTRUCTION_BUDGET = $(if $(filter dev,$(PROFILE)),1500,520)
BENCH_FLAGS := -O2 -Wall -Wextra -Werror
RUN_BENCH = $(OUT)/udapl-bench --udapl $(UDAPL) --library $(LIB_DIR) --channels $(BENCH_DIR) --grpc $(OUT)/grpc-bench

ifneq ($(filter bench,$(MAKECMDGOALS)),)
SHIPPED_CRATES += udapl-bench
endif
PACKAGES += libucx-dev libfabric-dev
CI_TARGETS += bench-briefly

.PHONY: bench bench-briefly

bench: packages lib grpc $(BENCH_PROGRAMS) python-site $(NIXL_SITE) $(PYTHON_PEERS) ## Compare with UCX, libfabric, NIXL, Mooncake, perftest and the original
	@tools/scripts/install-packages perftest
	PYTHONPATH=$(PYTHON_SITE):$(NIXL_SITE):$(PYTHON_PEERS) $(RUN_BENCH) --python $(VENV)/bin/python --json $(TARGET_DIR)/bench.json $(BENCH)

# It shows that every contender runs and delivers the right bytes. It judges only instructions, which need no idle machine.
bench-briefly: packages lib grpc $(BENCH_PROGRAMS)
	$(RUN_BENCH) --json /dev/null --rounds 1 --shorten 100 --unjudged --sizes 8,1048576 \
	  'shm ping-pong' 'tcp ping-pong' stream fetch-and-add sleeping ', 1 MiB' 'async shm round trip' 'requests, 256 B' >/dev/null
	$(RUN_BENCH) --json /dev/null --rounds 1 --instruction-budget $(INSTRUCTION_BUDGET) 'shm instructions'

$(PYTHON_PEERS): | python-site
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --target $@ \
	  mooncake-transfer-engine-non-cuda==0.3.13.post1

$(BENCH_DIR)/cost: tools/bench/cost.c
	mkdir -p $(@D)
	$(CC) $(BENCH_FLAGS) -pthread -o $@ $< -ldat2

$(BENCH_DIR)/dat.so: LIBRARIES := -ldat2
$(BENCH_DIR)/ucx.so: LIBRARIES := -isystem $(UCX_HOME)/include -L$(UCX_HOME)/lib -lucp -lucs
$(BENCH_DIR)/fabric.so: LIBRARIES := -lfabric
$(BENCH_DIR)/%.so: tools/bench/channels/%.c tools/bench/channels/channel.h $(wildcard $(UCX_HOME)/lib)
	mkdir -p $(@D)
	$(CC) $(BENCH_FLAGS) -shared -fPIC -Wl,-rpath,$(UCX_HOME)/lib -o $@ $< $(LIBRARIES)
