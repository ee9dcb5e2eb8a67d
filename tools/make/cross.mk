WINDOWS_CRATES += dat-core udapl udapl-provider-mock udapl-provider-tcp
CI_TARGETS += check-windows

.PHONY: check-windows
check-windows: ## Type-check the portable crates for Windows
	tools/scripts/check-windows $(WINDOWS_CRATES:%=-p %)
