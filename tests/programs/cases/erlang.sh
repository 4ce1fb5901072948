# Erlang gen_tcp: an active-mode echo server in one VM and a passive client in another, 5000 packets.
# packages: erlang-base
# shellcheck shell=bash

cat > e.erl <<'END'
-module(e). -export([server/0, client/0]).
server() -> {ok, L} = gen_tcp:listen(7000, [binary, {packet, 4}, {nodelay, true}]), {ok, S} = gen_tcp:accept(L), echo(S).
echo(S) -> receive {tcp, S, M} -> ok = gen_tcp:send(S, M), echo(S); {tcp_closed, S} -> halt(0) end.
client() -> {ok, S} = gen_tcp:connect({127,0,0,1}, 7000, [binary, {packet, 4}, {active, false}, {nodelay, true}]),
    [begin M = binary:copy(<<I:32>>, 4096), ok = gen_tcp:send(S, M), {ok, M} = gen_tcp:recv(S, 0, 10000) end || I <- lists:seq(1, 5000)],
    gen_tcp:close(S), halt(0).
END
erlc e.erl || fail erlc
bg $WRAP erl -noshell -s e server
port 7000; begin
$WRAP erl -noshell -s e client || fail "the echo differs"
finish $((2 * 5000 * 16384))
