# rsync of a 100 MB file from an rsync daemon with its defaults (chroot, user nobody).
# packages: rsync
# shellcheck shell=bash
STAYS_ON_TCP="two processes use the socket"

mkdir pub; head -c 100000000 /dev/urandom > pub/f
printf '%s\n' "log file = $D/log" "[pub]" "path = $D/pub" > rsyncd.conf
bg $WRAP rsync --daemon --no-detach --address 127.0.0.1 --config rsyncd.conf < /dev/null
port 873; begin
$WRAP rsync rsync://127.0.0.1/pub/f got && cmp pub/f got || fail "the file differs"
finish 100000000
