# The choice of addresses and GIDs, on every provider that crosses a network.

TEST_TARGETS += test-networks
PACKAGES += socat

.PHONY: test-networks
test-networks: packages build ## Test tcp, cma, openib and ucm on subnets, VLANs and tunnels, in the lab
	tools/lab/test-networks $(UDAPL)
