# The openib and ucm providers.

TEST_TARGETS += test-cm
PACKAGES += qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers libdapl2 dapl2-utils

.PHONY: test-cm bench-ucm-loss cm-programs

# Only in the dev profile does `build` make the test programs.
cm-programs: lib
	$(if $(filter dev,$(PROFILE)),,$(CARGO) build --profile $(PROFILE) $(WORKSPACE) --bins)

test-cm: packages cm-programs ## Test openib and ucm in the lab, with the original's programs and against its scm
	tools/lab/test-cm $(OUT) $(LIB_DIR)

bench-ucm-loss: packages cm-programs ## Time 1,000 ucm connections in the lab with 5% loss
	LAB_CPUS=2 tools/lab/test-cm $(OUT) $(LIB_DIR) loss-bench
