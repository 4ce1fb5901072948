# curl to Apache httpd (event MPM, www-data, default keep-alive limits: 100 requests a connection).
# packages: apache2 curl
# shellcheck shell=bash

web_root
cat > httpd.conf <<END
LoadModule mpm_event_module /usr/lib/apache2/modules/mod_mpm_event.so
LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
ServerName localhost
Listen 8080
User www-data
Group www-data
PidFile $D/httpd.pid
DefaultRuntimeDir $D
ErrorLog $D/error.log
DocumentRoot $D/www
END
bg setsid $WRAP apache2 -f "$D/httpd.conf" -DFOREGROUND
port 8080; begin
got=$($WRAP curl -sSf --noproxy '*' "http://127.0.0.1:8080/f?[1-$N]" | md5sum)
[ "$got" = "$want" ] || fail "the bodies differ"
! grep -i 'signal\|:error' error.log || fail "errors in the log"
finish $((N * 32768))
