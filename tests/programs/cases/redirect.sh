# One network namespace; the client's connection is redirected to another local port, as a sidecar proxy's rules do.
# packages: python3 nftables
# shellcheck shell=bash

nft -f - <<END || fail "no NAT in this kernel"
table ip nat { chain out { type nat hook output priority -100; tcp dport 80 redirect to :7000; }; }
END
bg $WRAP /usr/bin/python3 echo.py server
port 7000; begin
$WRAP /usr/bin/python3 echo.py 127.0.0.1 80 || fail "the echo differs"
finish $((2 * 5000 * 16384))
