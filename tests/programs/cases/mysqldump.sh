# mariadb-dump of a 60 MB table from MariaDB, piped into a client that restores it to another database.
# packages: mariadb-server
# shellcheck shell=bash

mkdir data run; chown mysql data run
mariadb-install-db --no-defaults --user=mysql --datadir="$D/data" --skip-test-db > install.log 2>&1 || fail install
bg $WRAP mariadbd --no-defaults --user=mysql --datadir="$D/data" --socket="$D/run/s" --bind-address=127.0.0.1 --skip-grant-tables 2> log
sql() { mariadb --no-defaults -N -S run/s -e "$1"; }
port 3306
sql 'create database a; create database b; use a; create table t (i int primary key, v text) select seq i, repeat(md5(seq), 64) v from seq_1_to_30000' || fail load
begin
$WRAP mariadb-dump --no-defaults -h 127.0.0.1 --single-transaction a | $WRAP mariadb --no-defaults -h 127.0.0.1 b || fail restore
[ "$(sql 'select count(*) from a.t join b.t using (i) where a.t.v = b.t.v')" = 30000 ] || fail "the rows differ"
finish $((2 * 30000 * 2048))
