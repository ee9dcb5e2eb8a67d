# The conformance kit's longer runs. `cargo test` runs its cases on mock, shm and tcp.

KIT := $(OUT)/udapl-conformance
SOAK_SECONDS ?= 600
SCHEDULES ?= 100000

PACKAGES += iproute2
CI_TARGETS += test-idle soak-briefly schedules-briefly test-all-to-all test-faults-lab

.PHONY: kit soak soak-briefly schedules schedules-briefly test-all-to-all test-idle test-faults-lab

# Only in the dev profile does `build` make the runner.
kit: build
	$(if $(filter dev,$(PROFILE)),,$(CARGO) build --profile $(PROFILE) $(SELECTION) -p udapl-conformance)

# Runs the runner on shm and on tcp at once, and fails if either does.
on_shm_and_tcp = $(KIT) shm $(1) & shm=$$!; tcp=0; $(KIT) tcp $(1) || tcp=$$?; wait $$shm && exit $$tcp

run_schedules = $(call on_shm_and_tcp,--schedules $(SCHEDULES) $(if $(SEED),--seed $(SEED)))

soak: kit ## Connect, transfer and kill peers on shm and tcp for 10 minutes (SOAK_SECONDS), then run the schedules
	$(call on_shm_and_tcp,--soak $(SOAK_SECONDS))
	$(run_schedules)

soak-briefly: kit
	$(call on_shm_and_tcp,--soak 20)

schedules: kit ## Run 100,000 random schedules on each of shm and tcp (SCHEDULES, SEED)
	$(run_schedules)

schedules-briefly: kit
	$(call on_shm_and_tcp,--schedules 3000 --seed 1)

test-all-to-all: kit ## Have 64 processes exchange messages with each other on shm
	$(KIT) shm --all-to-all 64

test-idle: kit ## Check that 100 idle connections cost almost no processor time
	$(KIT) shm --ignored idling
	$(KIT) tcp --ignored idling

test-faults-lab: packages kit ## Cut the link and delete the device under cma, openib and ucm in the lab
	tests/lab-faults $(KIT)
