# An echo client and server in two network namespaces on one bridge, as two containers on one host.
# packages: python3
# shellcheck shell=bash

two_containers

bg ip netns exec c2 $WRAP /usr/bin/python3 echo.py server
for _ in $(seq 100); do ss -N c2 -Hltn | grep -q . && break; sleep .1; done
DEV=v3; begin
ip netns exec c3 $WRAP /usr/bin/python3 echo.py 192.0.2.2 7000 || fail "the echo differs"
finish $((2 * 5000 * 16384))
