# The C library and the plug-ins. `make lib` puts those of the chosen PROFILE in $(LIB_DIR).

LIB_DIR := $(TARGET_DIR)/lib
C_TESTS := $(TARGET_DIR)/c-tests
MPI_HOME ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/intel-mpi
C_TEST_FLAGS := -O1 -g -Wall -Wextra -Werror -pthread

SHIPPED_CRATES += udapl-plugin-shm
PACKAGES += libdapl2 libdapl-dev dapl2-utils valgrind iproute2
CHECK_TARGETS += test-capi test-plugin
CI_TARGETS += test-capi-lab test-mpi
WITH_LIB := LIB_DIR=$(LIB_DIR) C_TESTS=$(C_TESTS)

.PHONY: lib c-tests test-capi test-plugin test-capi-lab test-mpi

# The link rule must see the archive's new time, so it runs in a make of its own once cargo has finished.
lib: build ## Build libdat2.so.2 and the shm plug-in in target/lib
	@$(MAKE) --silent $(OUT)/libdat2.so.2
	@install -D --compare --mode=755 --target-directory=$(LIB_DIR) $(OUT)/libdat2.so.2 $(OUT)/libudapl_shm.so
	@ln -sf libdat2.so.2 $(LIB_DIR)/libdat2.so

# Linked providers register themselves and nothing names them, hence the whole archive. Stale handles lead into the
# library's tables, hence nodelete.
$(OUT)/libdat2.so.2: $(OUT)/libdat2.a api/capi/src/variadic.c api/capi/libdat2.map
	$(CC) -shared -fPIC -O2 $(CFLAGS) -o $@ api/capi/src/variadic.c -Wl,--whole-archive $< -Wl,--no-whole-archive \
	  -Wl,-soname,libdat2.so.2,--version-script=api/capi/libdat2.map,--gc-sections,-Bsymbolic-functions,--as-needed \
	  -Wl,-z,nodelete,-z,defs,-z,relro,-z,now,-z,noexecstack $(LDFLAGS) -lpthread -ldl -lm

test-capi: c-tests ## Test libdat2 on shm and tcp
	$(WITH_LIB) api/capi/tests/on-host

test-plugin: c-tests ## Test the shm plug-in under the original libdat2, and under ours
	$(WITH_LIB) api/plugin-shm/tests/run

test-capi-lab: c-tests ## Test libdat2 on cma, alone and against the original
	tools/lab/rdma-lab '$(WITH_LIB) api/capi/tests/in-lab'

test-mpi: lib ## Run Intel MPI, which this fetches, over libdat2
	@tools/scripts/install-packages netpipe-mpich2 python3-pip
	[[ -f '$(MPI_HOME)/lib/libstrtok.so' ]] || MPI_HOME='$(MPI_HOME)' tools/lab/intel-mpi --install
	mkdir -p $(C_TESTS)
	$(CC) $(C_TEST_FLAGS) -o $(C_TESTS)/all-ranks api/capi/tests/all-ranks.c -L'$(MPI_HOME)/lib' -l:libmpi.so.12
	tools/lab/rdma-lab '$(WITH_LIB) MPI_HOME="$(MPI_HOME)" api/capi/tests/mpi'

c-tests: lib
	@$(MAKE) --silent $(C_TESTS)/cases $(C_TESTS)/dlopen

$(C_TESTS)/cases: $(wildcard api/capi/tests/c/*)
	mkdir -p $(@D)
	$(CC) $(C_TEST_FLAGS) -o $@ $(filter %.c,$^) -L$(LIB_DIR) -ldat2

$(C_TESTS)/dlopen: api/capi/tests/dlopen.c
	mkdir -p $(@D)
	$(CC) $(C_TEST_FLAGS) -o $@ $< -ldl
