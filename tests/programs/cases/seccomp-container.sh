# redis-cli to Redis, both under the default seccomp profile of container runtimes (Podman's copy), loaded before exec.
# packages: redis-server python3-seccomp golang-github-containers-common
# shellcheck shell=bash

cat > confine.py <<'END'
import errno, json, os, seccomp, sys
f = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
for rule in json.load(open("/usr/share/containers/seccomp.json"))["syscalls"]:
    if rule["action"] == "SCMP_ACT_ALLOW" and not rule.get("includes", {}).get("caps"):
        args = [seccomp.Arg(a["index"], getattr(seccomp, a["op"][9:]), a["value"], a.get("valueTwo", 0)) for a in rule["args"] or []]
        for name in rule["names"]:
            try: f.add_rule(seccomp.ALLOW, name, *args)
            except Exception: pass  # not on this architecture
f.load(); os.execvp(sys.argv[1], sys.argv[1:])
END
CLIENT="/usr/bin/python3 confine.py"
bg $CLIENT $WRAP redis-server --save '' --loglevel warning --logfile redis.log
port 6379; begin
head -c 12288 /dev/urandom | base64 -w 0 > value
redis-cli -x set k < value > /dev/null
$CLIENT $WRAP redis-cli -r 4000 get k > out
[ "$(uniq -c out | tr -d " ")" = "4000$(cat value)" ] || fail "the values differ"
finish $((4000 * 16384))
