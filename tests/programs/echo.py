"""An echo server, or a client that checks 5,000 echoes of 16 KiB: echo.py server | echo.py HOST PORT"""

import os
import socket
import sys

if sys.argv[1] == "server":
    listener = socket.create_server(("0.0.0.0", 7000))
    exec(os.environ.get("AFTER_LISTEN", ""))
    with listener.accept()[0] as peer:
        while message := peer.recv(65536):
            peer.sendall(message)
else:
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as peer:
        for _ in range(5000):
            message = os.urandom(16384)
            peer.sendall(message)
            assert peer.recv(len(message), socket.MSG_WAITALL) == message
