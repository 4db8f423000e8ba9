#!/bin/bash
# Checks the service on a GPU: a daemon of its own as root, and two unprivileged users at once.
#
#   cargo build --release --workspace && target/release/gpusafe-suite --build-only bugs/global/
#   sudo tests/service/check.sh target/release
#
# Further arguments go to gpusafe-suite; every user must be able to read its folders. TENANT may
# name a build of tenant.cu, and VERBOSE=1 prints the logs. Without root or a GPU it exits 77.
set -u
readonly ALICE=61001 BOB=61002 MIB=$((1 << 20)) OUT_OF_MEMORY=2
build=${1:?give the folder that holds gpusafed}; shift
[ "$(id -u)" = 0 ] && [ -e /dev/nvidiactl ] || { echo "skipped: needs root and a GPU"; exit 77; }

work=$(mktemp -d); chmod 755 "$work"
trap 'exec 2> /dev/null; kill -KILL $(jobs -p); rm -rf "$work"' EXIT
trap '' PIPE
install "$build"/{gpusafed,gpusafectl,gpusafe-suite,libgpusafe.so} "$work" || exit 1
if [ -n "${TENANT:-}" ]; then install "$TENANT" "$work/tenant"
else nvcc -O2 -arch=native -lineinfo -o "$work/tenant" "$(dirname "$0")/tenant.cu"; fi || exit 1
install -d -m 1777 "$work/cache"
printf '[user.%s]\nmemory_quota = "12 GiB"\n' $BOB > "$work/policy.toml"
export GPUSAFE_SOCKET=$work/socket
failures=0
declare -A input output pid

check() { # WHAT COMMAND...
    if "${@:2}"; then echo "ok   $1"; else echo "FAIL $1: ${*:2}"; failures=$((failures + 1)); fi
}
now() { echo $((${EPOCHREALTIME//[.,]/} / 1000)); }
within() { # MILLISECONDS COMMAND...
    local end=$(($(now) + $1))
    until "${@:2}"; do [ "$(now)" -lt $end ] || return 1; sleep 0.02; done
}
as() { setpriv --reuid "$1" --regid "$1" --clear-groups env XDG_CACHE_HOME="$work/cache/$1" "${@:2}"; }
query() { as "$1" "$work/gpusafectl" "$2" --json | tr -d ' '; }
shows() { query "$1" status | tr -d '\n' | grep "\"pid\":${pid[$2]}[,}]" > /dev/null; }
logged() { query 0 events | grep "\"uid\":$1[,}]" | grep "$2" > /dev/null; }

start_daemon() {
    "$work/gpusafed" --socket "$GPUSAFE_SOCKET" --config "$work/policy.toml" \
        --state-dir "$work/state" --shim "$work/no-shim" >> "$work/daemon.log" 2>&1 &
    daemon=$!
    within 2000 test -S "$GPUSAFE_SOCKET"
}
start() { # NAME USER GPUSAFE [VARIABLE=VALUE...]
    local to from
    mkfifo "$work/$1".{in,out}
    as "$2" LD_PRELOAD="$work/libgpusafe.so" GPUSAFE="$3" "${@:4}" "$work/tenant" \
        < "$work/$1.in" > "$work/$1.out" 2> "$work/$1.log" &
    exec {to}> "$work/$1.in" {from}< "$work/$1.out"
    input[$1]=$to output[$1]=$from
}
send() { echo "$2 ${3:-0}" >&"${input[$1]}"; }
ask() { local answer; send "$@"; read -r -t 8 -u "${output[$1]}" answer; echo "${answer:-none}"; }
gives() { [ "$(ask "${@:2}")" = "$1" ]; }

start_daemon
start alice $ALICE 1; start bob $BOB 1; start victim $ALICE 1; start crasher $BOB guard
start alone $ALICE 1 GPUSAFE_SOCKET="$work/no-socket"; start plain $BOB 0
for name in "${!input[@]}"; do pid[$name]=$(ask "$name" pid); done

for size in 1024 16384 65536 100000 $MIB $((2 * MIB)) $((64 * MIB)); do
    own=$(ask alone time $size) served=$(ask alice time $size)
    check "allocating and freeing $size bytes: $served ns, $own in-process" test "$served" -gt 0
done
echo "     1024 bytes after a pause: $(ask alice time-idle 1024) ns, $(ask alone time-idle 1024) in-process"

for name in alice bob victim crasher plain; do
    for size in $((3 * MIB)) 100000 4096; do ask $name allocate $size > /dev/null; done
done
check "status shows alice only her own" eval "shows $ALICE alice && ! shows $ALICE bob"
check "status shows bob only his own" eval "shows $BOB bob && ! shows $BOB alice"
check "status shows root both" eval 'shows 0 alice && shows 0 bob'
[ -z "${VERBOSE:-}" ] || { "$work/gpusafectl" status; "$work/gpusafectl" doctor; }

check "an allocation within the quota succeeds" gives 0 bob allocate $((8192 * MIB))
check "one over it is out of memory" gives $OUT_OF_MEMORY bob allocate $((8192 * MIB))
check "also for the user's other process" gives $OUT_OF_MEMORY crasher allocate $((8192 * MIB))
check "a free makes room" eval 'gives 0 bob free && gives 0 bob allocate $((8192 * MIB)) && gives 0 bob free'

ask victim allocate $((8192 * MIB)) > /dev/null
before=$(ask plain free-mib) killed=$(now)
is_back() { [ "$(ask plain free-mib)" -ge $((before + 8192)) ]; }
kill -KILL "${pid[victim]}"
check "a killed client's memory is back within a second" within 1000 is_back
echo "     it took $(($(now) - killed)) ms"

send crasher overflow-later; sleep 0.5; kill -KILL "${pid[crasher]}"
check "a fault outlives its client" within 1000 logged $BOB '"size":4096.*didnotreport'

kill -KILL $daemon; wait $daemon 2> /dev/null
check "without the daemon, allocations go on" eval 'gives 0 alice allocate 4096 && gives 0 alice touch'
check "and so do frees" eval 'gives 0 bob free && gives 0 bob touch'
start_daemon
check "both attach again" within 3000 eval 'shows 0 alice && shows 0 bob'
check "with their memory whole" eval 'gives 0 alice allocate 8192 && gives 0 alice touch && gives 0 bob touch'
check "and their quota in force" gives $OUT_OF_MEMORY bob allocate $((12287 * MIB))
send alice overflow
check "and findings are logged" within 3000 logged $ALICE '"size":8192'

ask plain overflow $((1 << 40)) > /dev/null
if head -c0 /dev/kmsg 2> /dev/null; then
    check "an unprotected program's Xid 31 is logged with its user" \
        within 2000 logged $BOB "\"pid\":${pid[plain]},.*\"xid\":31"
else
    echo "skip the Xid log: /dev/kmsg cannot be read"
fi

suite() { as "$1" "$work/gpusafe-suite" --quick "${@:2}" > "$work/suite-$1.log" 2>&1; }
suite $BOB "$@" bugs/global/loop- & other=$!
check "alice's half of the global-memory bugs" suite $ALICE "$@" bugs/global/ --skip /loop-
check "bob's half" wait $other
check "their findings went through the daemon" \
    eval "logged $ALICE null-access && logged $BOB exact-check"
tail -qn1 "$work"/suite-*.log

if [ $failures != 0 ] || [ -n "${VERBOSE:-}" ]; then
    "$work/gpusafectl" events | tail -n 8
    for log in "$work"/*.log; do echo "--- ${log##*/}"; grep -v '^ok ' "$log" | head -n 12 | cut -c-300; done
fi
[ $failures = 0 ]
