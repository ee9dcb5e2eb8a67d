# The RDMA providers under profiles of other drivers. See docs/contributing.md.

CI_TARGETS += test-strict-card

ROCE_AND_IB_CARDS := mlx5 mlx5-ib mlx4 bnxt_re irdma hns strict
IWARP_CARDS := erdma cxgb4 siw
CARD_CHECKS := strict:suite rules siw:connects erdma:commands irdma:restart mlx5:restart cluster:bulk
on_each_provider = $(foreach card,$(1),$(card):cma $(card):openib $(card):ucm)
CARD_PARTS ?= $(call on_each_provider,$(ROCE_AND_IB_CARDS)) $(IWARP_CARDS:%=%:cma) $(CARD_CHECKS)

.PHONY: test-cards test-strict-card card-report

test-cards: packages kit cm-programs c-tests ## Run the kit on cma, openib and ucm under every card profile (CARD_PARTS)
	@$(MAKE) --silent $(C_TESTS)/libcard.so $(C_TESTS)/card-rules
	tools/lab/test-cards $(OUT) $(LIB_DIR) $(C_TESTS) $(CARD_PARTS)

test-strict-card:
	@$(MAKE) test-cards CARD_PARTS='$(call on_each_provider,strict) $(CARD_CHECKS)'

card-report: build ## Run the kit on this host's RDMA adapters, and write udapl-card-report.txt (ADAPTERS)
	tools/scripts/card-report $(UDAPL) udapl-card-report.txt $(ADAPTERS)

$(C_TESTS)/libcard.so: $(wildcard tools/lab/cards/layer/*)
	mkdir -p $(@D)
	$(CC) $(C_TEST_FLAGS) -O2 -Wno-missing-field-initializers -shared -fPIC -fvisibility=hidden -o $@ $(filter %.c,$^)

$(C_TESTS)/card-rules: tools/lab/cards/rules.c
	mkdir -p $(@D)
	$(CC) $(C_TEST_FLAGS) -o $@ $<
