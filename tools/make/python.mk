# The Python package. Its tools go in a virtual environment below the build folder.

PYTHON ?= python3
PYTHON_DIR := $(TARGET_DIR)/python
VENV := $(PYTHON_DIR)/venv
PYTHON_SITE := $(PYTHON_DIR)/site-$(PROFILE)
NIXL_SITE := $(PYTHON_DIR)/nixl

PACKAGES += python3-venv
CI_TARGETS += lint-python test-python

.PHONY: wheel python-site lint-python test-python check-wheel

$(VENV)/installed: api/python/requirements-dev.txt
	@tools/scripts/install-packages python3-venv
	$(PYTHON) -m venv --clear $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

# Only the wheel needs its linker, which is large.
$(VENV)/zig: $(VENV)/installed
	$(VENV)/bin/pip install --quiet --disable-pip-version-check ziglang==0.17.1
	touch $@

# NIXL would bring PyTorch and CUDA, and needs neither here.
$(NIXL_SITE): | $(VENV)/installed
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps --target $@ nixl==1.5.2 nixl-cu12==1.5.2

wheel: build-packages $(VENV)/zig ## Build the Python package in target/wheels
	rm -f $(TARGET_DIR)/wheels/udapl-*.whl
	PATH=$(abspath $(VENV))/bin:$$PATH maturin build --profile $(PROFILE) --out $(TARGET_DIR)/wheels \
	  --compatibility manylinux_2_28 -- -C linker=$(abspath tools/packaging/link-for-manylinux)

# A folder to import the package from. The dev profile has already compiled the module with the rest of the workspace.
python-site: $(if $(filter dev,$(PROFILE)),build,wheel) $(VENV)/installed
	rm -rf $(PYTHON_SITE)
ifeq ($(PROFILE),dev)
	mkdir -p $(PYTHON_SITE)
	cp -r api/python/udapl $(PYTHON_SITE)
	cp $(OUT)/libudapl_python.so $(PYTHON_SITE)/udapl/_native.abi3.so
else
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --target $(PYTHON_SITE) $(TARGET_DIR)/wheels/udapl-*.whl
endif

lint-python: $(VENV)/installed ## Run ruff and mypy
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy

test-python: packages python-site $(NIXL_SITE) ## Test the Python package, here and between two guests of the lab
	PYTHONPATH=$(abspath $(PYTHON_SITE)):$(abspath $(NIXL_SITE)) $(VENV)/bin/pytest --quiet
	tools/lab/test-python $(VENV)/bin/python $(PYTHON_SITE)

check-wheel: wheel ## Run the Python example outside the checkout, from the wheel and from a git URL
	tools/packaging/check-wheel $(PYTHON) $(TARGET_DIR)/wheels/udapl-*.whl
