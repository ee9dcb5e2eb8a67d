# shellcheck shell=bash
# What the scripts beside this one share. They run from the top of the checkout, after `make c-tests`.

LIB_DIR=$(realpath -m "${LIB_DIR:-target/lib}")
C_TESTS=$(realpath -m "${C_TESTS:-target/c-tests}")
export LD_LIBRARY_PATH=$LIB_DIR
failures=0

# The original's programs listen on fixed ports, some of which the kernel also gives to outgoing connections.
keep_fixed_ports_free() { { echo 50000 60999 >/proc/sys/net/ipv4/ip_local_port_range; } 2>/dev/null; }

# isolate "$@": starts the script again with a loopback network of its own, if this host allows that.
isolate() {
  local unshare=(unshare --net)
  ((EUID == 0)) || unshare+=(--map-root-user)
  if [[ -n ${ISOLATED:-} ]]; then
    PATH=$PATH:/usr/sbin ip link set lo up || exit
    keep_fixed_ports_free
  elif "${unshare[@]}" true 2>/dev/null; then
    ISOLATED=1 exec "${unshare[@]}" "$0" "$@"
  fi
}

# check NAME COMMAND...
check() {
  if "${@:2}"; then
    echo "pass $1"
  else
    echo "FAIL $1"
    failures=$((failures + 1))
  fi
}

# loading 'LIBRARY...' COMMAND...: also fails unless these are the DAT libraries that it and its children loaded.
loading() {
  local logs loaded expected status=0
  logs=$(mktemp -d)
  LD_DEBUG=files LD_DEBUG_OUTPUT=$logs/log "${@:2}" || status=$?
  loaded=$(cat "$logs"/log.* | sed -nE 's/.*calling init: (.*\/lib(dat2|dapl|udapl)[^/]*)$/\1/p' | sort -u | xargs -r realpath | sort -u)
  expected=$(xargs realpath <<<"$1" | sort -u)
  rm -rf "$logs"
  [[ $loaded == "$expected" ]] || { echo "loaded ${loaded//$'\n'/ }, not ${expected//$'\n'/ }" && status=1; }
  return "$status"
}

on_ours_alone() { loading "$LIB_DIR/libdat2.so.2" "$@"; }

original() { cc -print-file-name="$1"; }

# consumers ADAPTER: our own C programs
consumers() {
  check "cases on $1" "$C_TESTS/cases" "$1"
  check "private loading on $1" "$C_TESTS/dlopen" "$1"
}
