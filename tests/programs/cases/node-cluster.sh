# curl to Node.js in cluster mode (the primary accepts and passes each socket to a worker), kept alive.
# packages: nodejs curl
# shellcheck shell=bash

head -c 32768 /dev/urandom > f; N=1500
want=$(for _ in $(seq $N); do echo f; done | xargs cat | md5sum)
cat > s.js <<'END'
const cluster = require('cluster'), body = require('fs').readFileSync('f');
if (cluster.isPrimary) { cluster.fork(); cluster.fork(); }
else require('http').createServer((_, res) => res.end(body)).listen(8080, '127.0.0.1');
END
bg $WRAP node s.js
port 8080; begin
for c in 1 2; do $WRAP curl -sSf --noproxy '*' "http://127.0.0.1:8080/f?[1-$N]" | md5sum > got$c & C="${C:-} $!"; done; wait $C
[ "$(cat got1)" = "$want" ] && [ "$(cat got2)" = "$want" ] || fail "the bodies differ"
finish $((2 * N * 32768))
