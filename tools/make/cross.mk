# Other systems, cross-built and emulated. See docs/contributing.md.

CROSS_DIR := $(TARGET_DIR)/cross
CROSS_TARGETS := build-windows test-windows build-aarch64 test-aarch64

CI_BUILDS += build-windows build-aarch64
CI_LAST_TARGETS += test-windows test-aarch64

.PHONY: $(CROSS_TARGETS) check-windows

# Compiling takes longer than running, so little is optimised. The two systems share the host's build scripts and macros.
CROSS := CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0 tools/cross

build-windows:
	@tools/scripts/install-packages wine wine64 gcc-mingw-w64-x86-64-win32
	$(CROSS)/windows build $(CROSS_DIR)

test-windows: build-windows build ## Build for Windows, and run the portable tests under Wine
	@tools/scripts/install-packages iproute2 util-linux
	$(CROSS)/windows test $(CROSS_DIR) $(UDAPL)

check-windows: build-windows

build-aarch64: build-packages
	@tools/scripts/install-packages qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross libdapl-dev librdmacm-dev
	$(CROSS)/aarch64 build $(CROSS_DIR)

test-aarch64: build-aarch64 ## Build everything for AArch64, and run the kit and the C tests under QEMU
	$(CROSS)/aarch64 test $(CROSS_DIR)
