# scp, and then rsync over ssh, of a 40 MB file to a private sshd.
# packages: openssh-server openssh-client rsync
# shellcheck shell=bash
STAYS_ON_TCP="inherited the socket through exec"

mount -t tmpfs none /run && mkdir /run/sshd || fail mount
ssh-keygen -qN '' -t ed25519 -f host; ssh-keygen -qN '' -t ed25519 -f id; head -c 40000000 /dev/urandom > f
printf '%s\n' "ListenAddress 127.0.0.1:2222" "HostKey $D/host" "AuthorizedKeysFile $D/id.pub" "StrictModes no" \
    "PidFile none" "LogLevel ERROR" "UsePAM yes" "Subsystem sftp internal-sftp" > sshd.conf
printf '%s\n' "Port 2222" "IdentityFile $D/id" "UserKnownHostsFile $D/known" "BatchMode yes" > ssh.conf
echo "[127.0.0.1]:2222 $(cat host.pub)" > known
bg $WRAP /usr/sbin/sshd -De -f "$D/sshd.conf"
port 2222; begin
$WRAP scp -qF ssh.conf f "127.0.0.1:$D/a" && cmp f a || fail scp
$WRAP rsync -e "ssh -F ssh.conf" f "127.0.0.1:$D/b" && cmp f b || fail rsync
finish 80000000
