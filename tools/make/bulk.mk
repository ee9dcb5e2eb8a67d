# Bulk transfers on links that come and go, and their aborts.

ABORTS ?= 10000
LAB_ABORTS ?= 200
SEEDS ?= 0..100000

PACKAGES += iproute2 util-linux
CI_TARGETS += test-rails aborts-briefly

.PHONY: test-rails bench-failover aborts aborts-briefly simulate

test-rails: packages cm-programs ## Cut and restore links under batches, between namespaces and in the lab
	tools/lab/test-rails $(OUT)

bench-failover: packages cm-programs ## The same on an idle machine, where a dead link must cost under 1 s
	JUDGE_TIMES=1 tools/lab/test-rails $(OUT)

aborts: packages kit ## Abort 10,000 batches on each of shm and tcp, and 200 on cma (ABORTS, LAB_ABORTS, SEED)
	$(call on_shm_and_tcp,--aborts $(ABORTS) $(if $(SEED),--seed $(SEED)))
	tools/lab/rdma-lab '$(KIT) cma:eth0 --aborts $(LAB_ABORTS) $(if $(SEED),--seed $(SEED))'

aborts-briefly: kit
	$(call on_shm_and_tcp,--aborts 1000 --seed 1)

simulate: ## Play 100,000 seeded runs of bulk transfers on a simulated network (SEEDS=FIRST..END)
	UDAPL_SEEDS=$(SEEDS) cargo test -p udapl-bulk --lib seeded_faults
