#!/bin/bash
# Process 1 of a node, in namespaces of its own: nothing mounted here shows on the machine.
# Arguments: the node's cgroup folders, each followed by the mount that it replaces.
set -eu
mount -t proc proc /proc

if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
  # Version 2 hands controllers down only from a group that has no processes.
  mount --bind "$1" /sys/fs/cgroup
  mkdir /sys/fs/cgroup/init
  echo $$ >/sys/fs/cgroup/init/cgroup.procs
  controllers=$(sed -E 's/\w+/+&/g' /sys/fs/cgroup/cgroup.controllers)
  until echo "$controllers" >/sys/fs/cgroup/cgroup.subtree_control; do sleep 0.1; done
else
  while [ $# -gt 0 ]; do mount --bind "$1" "$2"; shift 2; done
fi

mount --bind "$VOLUME" "$NODE_DISK/${VOLUME_ON_NODE#/var/}"
mount --rbind "$NODE_DISK" /var
mount -t tmpfs -o mode=755 tmpfs /run
cd /
# Under systemd this file is a link into /run.
[ -e /etc/resolv.conf ] || install -D /dev/null "$(realpath -m /etc/resolv.conf)"
mount --bind /var/config/resolv.conf /etc/resolv.conf

# The kubelet sets these for the whole machine unless they have the right value. It gets copies that do.
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  copy=$(mktemp -p /run)
  echo "${setting#*=}" >"$copy"
  mount --bind "$copy" "/proc/sys/${setting%=*}"
done
mount --make-rshared /
echo "$NODE_NAME" >/proc/sys/kernel/hostname

containerd --config /var/config/containerd.toml &
until [ -S /var/containerd.sock ]; do sleep 0.1; done
kubelet --config /var/config/kubelet.json --kubeconfig /var/config/kubelet.kubeconfig \
  --node-ip "$NODE_ADDRESS" --housekeeping-interval 60s &
kube-proxy --config /var/config/kube-proxy.json &
wait
