#!/bin/sh
# Exports /run/server from the guest, and gives each client a network namespace that reaches it as `server`.
# A client needs a namespace and a name of its own, or the kernel would let them share their caches.
set -e
: "${DRAWBAR_NFS_GUEST:?this script changes the system, and is only for the guest}"
ip link set lo up
ip link add switch type bridge
ip address add 192.0.2.100/24 dev switch
ip link set switch up
for node in 0 1 2; do
    ip netns add "node$node"
    ip link add "node$node" type veth peer name eth0 netns "node$node"
    ip link set "node$node" master switch up
    ip -n "node$node" address add "192.0.2.1$node/24" dev eth0
    ip -n "node$node" link set eth0 up
    ip -n "node$node" link set lo up
done
hostname server
printf '127.0.0.1 localhost\n192.0.2.100 server\n' >/etc/hosts

mkdir -p /run/server /run/rpcbind /var/lib/nfs/v4recovery
mkfs.ext4 -q -m 0 -b 4096 /run/server.img 96M
mount -o loop /run/server.img /run/server
mount -t nfsd nfsd /proc/fs/nfsd
touch /var/lib/nfs/etab /var/lib/nfs/rmtab
useradd --system _rpc 2>/dev/null || true
rpcbind
exportfs -i -o rw,sync,no_subtree_check,no_root_squash,fsid=0 192.0.2.0/24:/run/server
rpc.mountd
rpc.nfsd --grace-time 10 4
