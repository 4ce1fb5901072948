# Python grpcio (the C core), default options: 3000 unary echo calls on one channel.
# packages: python3-grpcio
# shellcheck shell=bash

cat > g.py <<'END'
import concurrent.futures as f, grpc, os, signal, sys
if sys.argv[1] == "server":
    s = grpc.server(f.ThreadPoolExecutor(4))
    s.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("e", {"E": grpc.unary_unary_rpc_method_handler(lambda m, c: m)})])
    s.add_insecure_port("127.0.0.1:7000"); s.start()
    signal.signal(signal.SIGTERM, lambda *_: s.stop(0)); s.wait_for_termination()
else:
    with grpc.insecure_channel("127.0.0.1:7000", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/e/E")
        for _ in range(3000):
            m = os.urandom(16384); assert call(m, timeout=10) == m
END
bg $WRAP /usr/bin/python3 g.py server
port 7000; begin
$WRAP /usr/bin/python3 g.py client || fail "the echo differs"
finish $((2 * 3000 * 16384))
