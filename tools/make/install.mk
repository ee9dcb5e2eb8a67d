# Installing, the Debian package, and the checks that a new user's first steps work.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
DATADIR ?= $(PREFIX)/share

VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DEB = $(TARGET_DIR)/udapl_$(VERSION)_$(shell dpkg --print-architecture).deb
DEB_TREE := $(TARGET_DIR)/deb
COMPLETIONS := bash:bash-completion/completions/udapl zsh:zsh/site-functions/_udapl fish:fish/vendor_completions.d/udapl.fish

PACKAGES += libdapl2 libdapl-dev dapl2-utils util-linux
CI_TARGETS += check-doctor check-deb
CI_BUILDS += check-git-install check-crates

.PHONY: install uninstall deb check-doctor check-deb check-git-install check-crates

# Under sudo it takes what `make` has built: root may have no cargo, and would leave files that the user cannot remove.
# The library has a folder of its own, so that no program takes it for the system's libdat2.so.2 unasked.
install: $(if $(SUDO_USER),,lib) ## Install the command and the C library (PREFIX, DESTDIR)
	@[[ -x $(UDAPL) && -f $(OUT)/libdat2.so.2 ]] || { echo 'Run make first, without sudo.' >&2; exit 1; }
	install -D -m 755 -t '$(DESTDIR)$(BINDIR)' $(UDAPL)
	install -D -m 644 -t '$(DESTDIR)$(LIBDIR)/udapl' $(OUT)/libdat2.so.2
	ln -sf libdat2.so.2 '$(DESTDIR)$(LIBDIR)/udapl/libdat2.so'
	sed 's|@LIBDIR@|$(LIBDIR)|; s|@VERSION@|$(VERSION)|' tools/packaging/udapl.pc.in | \
	  install -D -m 644 /dev/stdin '$(DESTDIR)$(LIBDIR)/pkgconfig/udapl.pc'
	install -d '$(DESTDIR)$(DATADIR)/man/man1'
	umask 022 && $(UDAPL) man-pages '$(DESTDIR)$(DATADIR)/man/man1'
	for shell in $(COMPLETIONS); do \
	  $(UDAPL) completions "$${shell%:*}" | install -D -m 644 /dev/stdin '$(DESTDIR)$(DATADIR)'/"$${shell#*:}"; \
	done
	install -D -m 644 -t '$(DESTDIR)$(DATADIR)/doc/udapl' LICENSE-APACHE LICENSE-MIT

uninstall: ## Remove what `make install` put there
	rm -rf '$(DESTDIR)$(LIBDIR)/udapl' '$(DESTDIR)$(DATADIR)/doc/udapl'
	rm -f '$(DESTDIR)$(BINDIR)/udapl' '$(DESTDIR)$(LIBDIR)/pkgconfig/udapl.pc' '$(DESTDIR)$(DATADIR)'/man/man1/udapl{,-*}.1
	for shell in $(COMPLETIONS); do rm -f '$(DESTDIR)$(DATADIR)'/"$${shell#*:}"; done

deb: lib ## Build a Debian package in target/
	rm -rf $(DEB_TREE)
	@$(MAKE) -o lib install DESTDIR=$(DEB_TREE) PREFIX=/usr
	tools/packaging/build-deb $(DEB_TREE) $(VERSION) $(DEB)

check-doctor: build
	LAB_TIMEOUT=240 tools/lab/rdma-lab 'tools/lab/test-doctor $(UDAPL)'

check-deb: deb
	tools/packaging/check-deb $(DEB)

check-git-install:
	tools/packaging/check-git-install

# Cargo takes a packaged version to be unchanging, and in a folder that it has seen would verify against old copies.
check-crates: build-packages
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	  CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0 $(CARGO) package --workspace --exclude udapl-python \
	  --allow-dirty --target-dir "$$scratch"
