# curl to gunicorn (two gthread workers as www-data, keep-alive).
# packages: gunicorn curl
# shellcheck shell=bash

web_root
cat > app.py <<'END'
body = open("www/f", "rb").read()
def app(environ, start):
    start("200 OK", [("Content-Length", str(len(body)))]); return [body]
END
bg $WRAP /usr/bin/gunicorn app:app -b 127.0.0.1:8080 -w 2 -k gthread -u www-data -g www-data --log-level warning
port 8080; begin
got=$($WRAP curl -sSf --noproxy '*' "http://127.0.0.1:8080/f?[1-$N]" | md5sum)
[ "$got" = "$want" ] || fail "the bodies differ"
finish $((N * 32768))
