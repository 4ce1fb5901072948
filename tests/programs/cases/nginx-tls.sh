# curl to nginx (TLS, two workers as www-data) to keepalive upstream nginx (sendfile); then a reload in mid-load.
# packages: nginx-light curl openssl
# shellcheck shell=bash

web_root
openssl req -x509 -newkey rsa:2048 -nodes -keyout k.pem -out c.pem -subj /CN=localhost 2>/dev/null
cat > back.conf <<END
daemon off; pid $D/back.pid; error_log stderr; user www-data; worker_processes 2; events {}
http { access_log off; sendfile on; tcp_nopush on; server { listen 127.0.0.1:8081; root $D/www; } }
END
cat > front.conf <<END
daemon off; pid $D/front.pid; error_log stderr; user www-data; worker_processes 2; events {}
http { access_log off; proxy_temp_path $D/tmp; upstream b { server 127.0.0.1:8081; keepalive 8; }
  server { listen 127.0.0.1:8443 ssl; ssl_certificate $D/c.pem; ssl_certificate_key $D/k.pem;
    location / { proxy_pass http://b; proxy_http_version 1.1; proxy_set_header Connection ""; } } }
END
bg $WRAP nginx -e stderr -c "$D/back.conf"
bg $WRAP nginx -e stderr -c "$D/front.conf"
port 8081; port 8443; begin
(sleep .5; kill -HUP "$(cat front.pid)") &
got=$($WRAP curl -sSf --noproxy '*' --cacert c.pem "https://localhost:8443/f?[1-$N]" | md5sum)
[ "$got" = "$want" ] || fail "the bodies differ"
finish $((2 * N * 32768))
