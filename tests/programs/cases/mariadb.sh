# The mariadb client (as www-data) to MariaDB (started by root with --user=mysql, default settings): 3000 queries.
# packages: mariadb-server mariadb-client
# shellcheck shell=bash

mkdir data run; chown mysql data run
mariadb-install-db --no-defaults --user=mysql --datadir="$D/data" --skip-test-db > install.log 2>&1 || fail install
bg $WRAP mariadbd --no-defaults --user=mysql --datadir="$D/data" --socket="$D/run/s" --bind-address=127.0.0.1 \
    --skip-grant-tables 2> log
port 3306
seq 3000 | sed 's/.*/select repeat(md5(&), 512);/' > q.sql
want=$(mariadb --no-defaults -N -S run/s < q.sql | md5sum)
begin
setpriv --reuid www-data --regid www-data --clear-groups $WRAP mariadb --no-defaults -N -h 127.0.0.1 < q.sql > out
[ "$(md5sum < out)" = "$want" ] && [ "$(wc -l < out)" = 3000 ] || fail "the rows differ"
finish $((3000 * 16384))
