# ZeroMQ REQ/REP over tcp://: 5000 echoes.
# packages: python3-zmq
# shellcheck shell=bash

cat > z.py <<'END'
import os, sys, zmq
c = zmq.Context()
if sys.argv[1] == "server":
    s = c.socket(zmq.REP); s.bind("tcp://127.0.0.1:7000")
    for _ in range(5000): s.send(s.recv())
else:
    s = c.socket(zmq.REQ); s.connect("tcp://127.0.0.1:7000")
    for _ in range(5000):
        m = os.urandom(16384); s.send(m); assert s.recv() == m
s.close(); c.term()
END
bg $WRAP /usr/bin/python3 z.py server
port 7000; begin
$WRAP /usr/bin/python3 z.py client || fail "the echo differs"
finish $((2 * 5000 * 16384))
