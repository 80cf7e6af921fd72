#!/bin/sh
# Sets up users, sudoers and PAM in a private mount namespace, then runs sshd. $1 is the test directory.
set -eu
cd "$1"

hash=$(openssl passwd -6 'pass word')
mkdir -p etc/pam.d home
printf '%s\n' 'sshd:x:990:990::/run/sshd:/usr/sbin/nologin' >etc/passwd
printf '%s\n' 'root:x:0:' 'staff:x:990:' >etc/group
: >etc/shadow

# Arguments: name, UID, GID, login shell.
add_user() {
    mkdir "home/$1"
    chown "$2" "home/$1"
    echo "$1:x:$2:$3::$PWD/home/$1:$4" >>etc/passwd
    echo "$1:$hash:19000:0:99999:7:::" >>etc/shadow
}
add_user root 0 0 /bin/bash
add_user ops 4001 990 /bin/bash
add_user admin 4002 990 /bin/sh
add_user guest 4003 990 /bin/sh
add_user fish 4004 990 /usr/bin/fish
add_user csh 4005 990 /usr/bin/tcsh
add_user locked 4006 990 /usr/sbin/nologin

cat >etc/sudoers <<SUDOERS
Defaults !fqdn, !syslog, logfile=$PWD/sudo.log, timestamp_timeout=0
Defaults passprompt="Passwort:", badpass_message="Das hat nicht funktioniert."
ops, fish, csh, locked ALL=(ALL) NOPASSWD: ALL
admin ALL=(ALL) ALL
SUDOERS
chmod 440 etc/sudoers

# Each failed password authentication appends a line to wrong-passwords.
cat >etc/pam.d/other <<PAM
auth [success=1 default=ignore] pam_unix.so nodelay
auth [default=die] pam_exec.so quiet seteuid log=$PWD/wrong-passwords /bin/true
auth required pam_permit.so
account required pam_permit.so
session required pam_permit.so
PAM

for name in passwd group shadow sudoers pam.d; do
    mount --bind "etc/$name" "/etc/$name"
done
for directory in /run /var/lib/sudo /var/log; do
    mount -t tmpfs -o mode=755 tmpfs "$directory"
done
mkdir /run/sshd
# Mount /tmp noexec, as hardened hosts do.
mount --rbind /tmp /tmp
mount -o remount,bind,noexec /tmp

exec /usr/sbin/sshd -D -f "$PWD/sshd_config" -e 2>>sshd.log
