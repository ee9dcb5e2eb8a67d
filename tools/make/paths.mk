# Connecting by name between hosts. See docs/connecting.md.

PACKAGES += iproute2 util-linux
TEST_TARGETS += test-paths

.PHONY: test-paths
test-paths: packages cm-programs ## Find the links and pair the cards of two hosts, between namespaces and in the lab
	tools/lab/test-paths $(OUT)
