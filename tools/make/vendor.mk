# Providers from outside the project: the template, and libraries that are loaded by path.

PACKAGES += libdapl2 libdapl-dev dapl2-utils
CHECK_TARGETS += test-template test-loaded
TEST_TARGETS += test-loaded-lab
CI_TARGETS += check-template

.PHONY: test-template test-loaded test-loaded-lab check-template

# It links against the libraries of the dev profile, which builds the whole workspace.
test-template: ## Run the kit on the provider template, linked and loaded, and on broken copies
	@$(MAKE) PROFILE=dev build
	provider-loaded/tests/test-template $(TARGET_DIR)/debug

test-loaded: lib ## Run the kit on the shm plug-in, loaded by path
	provider-loaded/tests/test-plug-in $(OUT)

test-loaded-lab: c-tests ## Run Rust and C programs on the original's cma library, loaded by path
	tools/lab/test-loaded $(OUT) $(LIB_DIR) $(C_TESTS)/dlopen

# test-template does without Cargo, so this is what reads the template's manifest.
check-template: ## Type-check the provider template as a package of its own
	cp Cargo.lock examples/provider-template/
	$(CARGO) check --manifest-path examples/provider-template/Cargo.toml --target-dir $(TARGET_DIR) --all-targets --all-features
