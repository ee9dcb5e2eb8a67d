# A GPU's memory. See docs/gpu.md.

CUDA_HEADERS := $(TARGET_DIR)/cuda/nvidia/cu13/include
STAND_IN := $(TARGET_DIR)/cuda/stand-in

CI_TARGETS += test-gpu

.PHONY: test-gpu

test-gpu: packages cm-programs python-site $(CUDA_HEADERS) ## Test a GPU's memory on a stand-in driver, and on a real one if there is one
	@$(MAKE) --silent $(STAND_IN)/libcuda.so.1 $(C_TESTS)/libcard.so
	UDAPL_CUDA_INCLUDE=$(abspath $(CUDA_HEADERS)) $(CARGO) test $(WORKSPACE) --lib -- --ignored nvidias_header
	PYTHONPATH=$(abspath $(PYTHON_SITE)) tools/lab/test-gpu $(OUT) $(STAND_IN) $(C_TESTS)/libcard.so $(VENV)/bin/pytest

$(CUDA_HEADERS): | $(TARGET_DIR)/python/venv/installed
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --target $(TARGET_DIR)/cuda nvidia-cuda-runtime==13.0.96

$(STAND_IN)/libcuda.so.1: $(wildcard tools/lab/gpu-driver/*) | $(CUDA_HEADERS)
	mkdir -p $(@D)
	$(CC) $(C_TEST_FLAGS) -O2 -shared -fPIC -fvisibility=hidden -isystem $(CUDA_HEADERS) -Wl,-soname,$(@F) -o $@ $(filter %.c,$^)
