#!/bin/busybox sh
# The guest's first process. Its root is the host's, read-only, under a layer of memory that takes the writes.
set -e
[ $$ = 1 ] || exit 1
/bin/busybox --install -s /bin
mkdir -p /proc /host /changes /guest /out
mount -t proc proc /proc
for module in /modules/*; do insmod "$module" 2>/dev/null || true; done  # some need CPU features
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t 9p -o trans=virtio out /out
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /guest
mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t devtmpfs devtmpfs /guest/dev
mkdir /guest/dev/shm
mount -t tmpfs tmpfs /guest/dev/shm
mount -t tmpfs tmpfs /guest/run
cp /command /guest/run/command
exec 3>/out/status
# Not chroot: the tests' mount namespaces need a root that is a mount.
exec switch_root /guest /bin/sh -c 'sh -e /run/command; echo $? >&3; echo o >/proc/sysrq-trigger; sleep 60'
