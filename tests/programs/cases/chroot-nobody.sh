# An echo server that listens, chroots into an empty folder and becomes nobody; its client runs as nobody too.
# packages: python3
# shellcheck shell=bash

mkdir jail
export AFTER_LISTEN="os.chroot('jail'); os.setgid(65534); os.setuid(65534)"
bg $WRAP /usr/bin/python3 echo.py server
port 7000; begin
setpriv --reuid nobody $WRAP /usr/bin/python3 echo.py 127.0.0.1 7000 || fail "the echo differs"
finish $((2 * 5000 * 16384))
