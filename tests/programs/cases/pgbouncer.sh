# psql (as www-data) to PgBouncer (as nobody, transaction pooling) to PostgreSQL (as postgres): 3000 queries.
# packages: postgresql pgbouncer
# shellcheck shell=bash

B=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)
as() { local user=$1; shift; setpriv --reuid "$user" --regid "$(id -g "$user")" --clear-groups "$@"; }
mkdir data; chown postgres data
as postgres "$B/initdb" -N -A trust data > init.log 2>&1 || fail initdb
echo '"postgres" ""' > users
cat > bouncer.ini <<END
[databases]
postgres = host=127.0.0.1 port=5432
[pgbouncer]
listen_addr = 127.0.0.1
unix_socket_dir =
auth_type = trust
auth_file = $D/users
pool_mode = transaction
END
bg setpriv --reuid postgres --regid postgres --clear-groups $WRAP "$B/postgres" -D data -k "$D/data" -c log_min_messages=fatal
bg $WRAP pgbouncer -q -u nobody bouncer.ini
port 5432; port 6432
for _ in $(seq 50); do "$B/pg_isready" -q -h "$D/data" && break; sleep .1; done
seq 3000 | sed "s/.*/select repeat(md5('&'), 512);/" > q.sql
want=$("$B/psql" -At -h "$D/data" -U postgres -f q.sql | md5sum)
begin
as www-data $WRAP "$B/psql" -At -h 127.0.0.1 -p 6432 -U postgres -f q.sql > out
[ "$(md5sum < out)" = "$want" ] && [ "$(wc -l < out)" = 3000 ] || fail "the rows differ"
finish $((2 * 3000 * 16384))
