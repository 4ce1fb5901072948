# curl to HAProxy (master-worker, chroot and user haproxy, as Debian ships it) to nginx, on kept-alive connections.
# packages: haproxy nginx-light curl
# shellcheck shell=bash

web_root
cat > nginx.conf <<END
daemon off; pid $D/nginx.pid; error_log stderr; user www-data; events {}
http { access_log off; keepalive_requests 100000; server { listen 127.0.0.1:8081; root $D/www; } }
END
mkdir jail
cat > haproxy.cfg <<END
global
    chroot $D/jail
    user haproxy
    group haproxy
defaults
    mode http
    timeout connect 5s
    timeout client 50s
    timeout server 50s
frontend f
    bind 127.0.0.1:8080
    default_backend b
backend b
    server s 127.0.0.1:8081
END
bg $WRAP nginx -e stderr -c "$D/nginx.conf"
bg $WRAP haproxy -W -db -f haproxy.cfg
port 8081; port 8080; begin
got=$($WRAP curl -sSf --noproxy '*' "http://127.0.0.1:8080/f?[1-$N]" | md5sum)
[ "$got" = "$want" ] || fail "the bodies differ"
finish $((2 * N * 32768))
