# The conformance kit under AddressSanitizer.

CI_BUILDS += asan-kit
CI_LAST_TARGETS += test-asan

ASAN_DIR := $(TARGET_DIR)/asan

.PHONY: asan-kit test-asan

# Naming the target keeps the flag away from build scripts and macros. Unoptimised code compiles soonest, and keeps
# every access that the source makes.
asan-kit:
	RUSTC_BOOTSTRAP=1 RUSTFLAGS='-Zsanitizer=address -Cforce-frame-pointers=yes' CARGO_PROFILE_DEV_OPT_LEVEL=0 \
	  CARGO_INCREMENTAL=0 $(CARGO) build -p udapl-conformance --target $(HOST_TUPLE) --target-dir $(ASAN_DIR)

# The kit makes allocations fail, which the sanitizer would otherwise take for an error.
test-asan: export ASAN_OPTIONS = allocator_may_return_null=1
test-asan: KIT = $(ASAN_DIR)/$(HOST_TUPLE)/debug/udapl-conformance
test-asan: asan-kit ## Run the conformance kit on shm and tcp under AddressSanitizer
	$(call on_shm_and_tcp)
