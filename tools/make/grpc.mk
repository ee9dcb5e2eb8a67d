# The tonic example. It is a package of its own, so that only these targets compile tonic.

CI_TARGETS += test-grpc
ON_GRPC = --manifest-path examples/grpc/Cargo.toml --target-dir $(TARGET_DIR)

.PHONY: grpc test-grpc

# The workspace's versions, so that its builds can be reused.
examples/grpc/Cargo.lock: Cargo.lock
	cp $< $@

grpc: examples/grpc/Cargo.lock
	$(CARGO) build $(ON_GRPC) --profile $(PROFILE)

test-grpc: examples/grpc/Cargo.lock ## Lint and run the tonic example
	$(CARGO) fmt --manifest-path examples/grpc/Cargo.toml --check
	$(CARGO) clippy $(ON_GRPC) --all-targets -- -D warnings
	$(CARGO) test $(ON_GRPC)
