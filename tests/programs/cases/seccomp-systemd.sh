# redis-cli to Redis under the filters of Debian's redis-server.service, loaded before exec as systemd does:
# SystemCallFilter=@system-service ~@privileged ~@resources (a violation kills), and RestrictAddressFamilies.
# packages: redis-server python3-seccomp systemd
# shellcheck shell=bash

cat > confine.py <<'END'
import errno, os, seccomp, socket, subprocess, sys
def calls(name):
    if name[0] != "@": return {name}
    lines = subprocess.check_output(["systemd-analyze", "syscall-filter", name], text=True).split("\n")[1:]
    return set().union(*(calls(l.strip()) for l in lines if l.strip()[:1] not in ("", "#")))
allowed = calls("@system-service") - calls("@privileged") - calls("@resources") | calls("@default")
os.setgid(33); os.setuid(33)
families = {getattr(socket, n) for n in "AF_INET AF_INET6 AF_UNIX AF_NETLINK".split()}
f = seccomp.SyscallFilter(seccomp.ALLOW)
for n in set(range(46)) - families: f.add_rule(seccomp.ERRNO(errno.EAFNOSUPPORT), "socket", seccomp.Arg(0, seccomp.EQ, n))
f.load()
f = seccomp.SyscallFilter(seccomp.KILL_PROCESS)
for name in allowed:
    try: f.add_rule(seccomp.ALLOW, name)
    except Exception: pass  # not on this architecture
f.load(); os.execvp(sys.argv[1], sys.argv[1:])
END
CLIENT="setpriv --reuid 1"
bg /usr/bin/python3 confine.py $WRAP redis-server --save '' --logfile /dev/null
port 6379; begin
head -c 12288 /dev/urandom | base64 -w 0 > value
redis-cli -x set k < value > /dev/null
$CLIENT $WRAP redis-cli -r 4000 get k > out
[ "$(uniq -c out | tr -d " ")" = "4000$(cat value)" ] || fail "the values differ"
finish $((4000 * 16384))
