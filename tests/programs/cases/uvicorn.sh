# curl to uvicorn with uvloop, on one kept-alive connection. It uses pip's wheel, which has its own libuv inside.
# packages: curl python3-venv
# pip: uvicorn uvloop httptools
# shellcheck shell=bash

web_root
cat > app.py <<'END'
body = open("www/f", "rb").read()
async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})
END
bg $WRAP "$PYTHON" -m uvicorn app:app --port 8080 --loop uvloop --lifespan off --log-level warning
port 8080; begin
got=$($WRAP curl -sSf --noproxy '*' "http://127.0.0.1:8080/f?[1-$N]" | md5sum)
[ "$got" = "$want" ] || fail "the bodies differ"
finish $((N * 32768))
