# The conformance kit's longer runs. `cargo test` runs its cases on mock, shm and tcp.

KIT := $(OUT)/udapl-conformance
SOAK_SECONDS ?= 600

PACKAGES += iproute2
CI_TARGETS += test-idle soak-briefly test-faults-lab

.PHONY: kit soak soak-briefly test-idle test-faults-lab

# Only in the dev profile does `build` make the runner.
kit: build
	$(if $(filter dev,$(PROFILE)),,$(CARGO) build --profile $(PROFILE) $(SELECTION) -p udapl-conformance)

# Runs the runner on shm and on tcp at once, and fails if either does.
on_shm_and_tcp = $(KIT) shm $(1) & shm=$$!; tcp=0; $(KIT) tcp $(1) || tcp=$$?; wait $$shm && exit $$tcp

soak: kit ## Connect, transfer and kill peers on shm and tcp for 10 minutes (SOAK_SECONDS)
	$(call on_shm_and_tcp,--soak $(SOAK_SECONDS))

soak-briefly: kit
	$(call on_shm_and_tcp,--soak 20)

test-idle: kit ## Check that 100 idle connections cost almost no processor time
	$(KIT) shm --ignored idling
	$(KIT) tcp --ignored idling

test-faults-lab: packages kit ## Cut the link and delete the device under cma, openib and ucm in the lab
	tests/lab-faults $(KIT)
