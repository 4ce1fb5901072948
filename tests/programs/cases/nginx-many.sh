# ab with 50 kept-alive connections to nginx (two workers, reuseport, sendfile): 40000 requests of 4 KiB.
# packages: nginx-light apache2-utils
# shellcheck shell=bash

mkdir www; head -c 4096 /dev/urandom > www/f
cat > nginx.conf <<END
daemon off; pid $D/nginx.pid; error_log stderr; user www-data; worker_processes 2; events {}
http { access_log off; sendfile on; server { listen 127.0.0.1:8080 reuseport; root $D/www; } }
END
bg $WRAP nginx -e stderr -c "$D/nginx.conf"
port 8080; begin
$WRAP ab -q -k -c 50 -n 40000 http://127.0.0.1:8080/f > out || fail ab
grep -q '^Failed requests: *0$' out && grep -q "^HTML transferred: *$((40000 * 4096)) " out || fail "$(cat out)"
finish $((40000 * 4096))
