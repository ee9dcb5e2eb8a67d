# The cma provider on Soft-RoCE. See docs/contributing.md.

LAB_PACKAGES := qemu-system-x86 busybox-static cpio kmod iproute2 rdma-core ibverbs-providers librdmacm1
PACKAGES += $(LAB_PACKAGES) librdmacm-dev
TEST_TARGETS += test-cma

.PHONY: test-cma
test-cma: ## Run the kit, `udapl perf` and real faults on cma, in the lab
	@tools/scripts/install-packages $(LAB_PACKAGES)
	@$(if $(filter dev,$(PROFILE)),:,$(MAKE) PROFILE=dev build)
	tools/lab/test-cma $(TARGET_DIR)/debug
