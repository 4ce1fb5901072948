# Two network namespaces on one bridge; the client dials a service address that is DNATed to the server.
# packages: python3 nftables
# shellcheck shell=bash

two_containers
echo 1 > /proc/sys/net/ipv4/ip_forward
nft -f - <<END || fail "no NAT in this kernel"
table ip nat {
    chain pre { type nat hook prerouting priority -100; ip daddr 198.51.100.1 tcp dport 80 dnat to 192.0.2.2:7000; }
    chain post { type nat hook postrouting priority 100; ct status dnat masquerade; }
}
END
bg ip netns exec c2 $WRAP /usr/bin/python3 echo.py server
for _ in $(seq 100); do ss -N c2 -Hltn | grep -q . && break; sleep .1; done
DEV=v3; begin
ip netns exec c3 $WRAP /usr/bin/python3 echo.py 198.51.100.1 80 || fail "the echo differs"
finish $((2 * 5000 * 16384))
