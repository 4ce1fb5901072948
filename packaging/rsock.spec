# scripts/package has already put the files in the build root. The payload is one that the rpm of RHEL 8 reads.
%global _binary_payload w6.gzdio
%global _build_id_links none
%global __requires_exclude_from ^/usr/(lib/rsock/by-libc|share)/
%global __provides_exclude_from ^/usr/lib/rsock/

Name: rsock
Version: @VERSION@
Release: 1
Summary: Moves unmodified TCP programs onto RDMA and shared memory
License: MIT AND BSD-3-Clause AND Apache-2.0
Packager: @MAINTAINER@
Requires: glibc >= @GLIBC@
Recommends: librdmacm, libibverbs

%description
The rsock command, the LD_PRELOAD library behind it, and a C library that
replaces rdma-core's rsocket in its API and on the wire.

%post
[ ! -x /sbin/ldconfig ] || /sbin/ldconfig
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl disable --now rsock-acmd.service || :
fi

%postun
[ ! -x /sbin/ldconfig ] || /sbin/ldconfig
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    [ "$1" = 0 ] || systemctl try-restart rsock-acmd.service || :
fi

%files
/usr/bin/rsock
/usr/include/rsock.h
/usr/lib/rsock
/usr/lib/systemd/system/rsock-acmd.service
%attr(755,root,root) /usr/lib64/librsock.so.1
/usr/lib64/librsock.so
/usr/lib64/pkgconfig/rsock.pc
/usr/share/bash-completion/completions/rsock
/usr/share/fish/vendor_completions.d/rsock.fish
/usr/share/zsh/site-functions/_rsock
/usr/share/rsock
/usr/share/doc/rsock
/usr/share/man/man*/*
