# The C library and the plug-ins. `make lib` puts those of the chosen PROFILE in $(LIB_DIR).

LIB_DIR := $(TARGET_DIR)/lib
C_TESTS := $(TARGET_DIR)/c-tests
C_TEST_FLAGS := -O1 -g -Wall -Wextra -Werror -pthread

PACKAGES += libdapl2 libdapl-dev dapl2-utils valgrind

.PHONY: lib c-tests

# The link rule must see the archive's new time, so it runs in a make of its own once cargo has finished.
lib: build ## Build libdat2.so.2 in target/lib
	@$(MAKE) --silent $(OUT)/libdat2.so.2
	@install -D --compare --mode=755 --target-directory=$(LIB_DIR) $(OUT)/libdat2.so.2
	@ln -sf libdat2.so.2 $(LIB_DIR)/libdat2.so

# Linked providers register themselves and nothing names them, hence the whole archive. Stale handles lead into the
# library's tables, hence nodelete.
$(OUT)/libdat2.so.2: $(OUT)/libdat2.a capi/src/variadic.c capi/libdat2.map
	$(CC) -shared -fPIC -O2 $(CFLAGS) -o $@ capi/src/variadic.c -Wl,--whole-archive $< -Wl,--no-whole-archive \
	  -Wl,-soname,libdat2.so.2,--version-script=capi/libdat2.map,--gc-sections,-Bsymbolic-functions,--as-needed \
	  -Wl,-z,nodelete,-z,defs,-z,relro,-z,now,-z,noexecstack $(LDFLAGS) -lpthread -ldl -lm

c-tests: lib
	@$(MAKE) --silent $(C_TESTS)/cases $(C_TESTS)/dlopen

$(C_TESTS)/cases: $(wildcard capi/tests/c/*)
	mkdir -p $(@D)
	$(CC) $(C_TEST_FLAGS) -o $@ $(filter %.c,$^) -L$(LIB_DIR) -ldat2

$(C_TESTS)/dlopen: capi/tests/dlopen.c
	mkdir -p $(@D)
	$(CC) $(C_TEST_FLAGS) -o $@ $< -ldl
