# The nodes of topology.py. The provider adds the volume's mount, whose path depends on the checkout.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: drawbar
networking:
  apiServerAddress: 127.0.0.1
kubeadmConfigPatches:
  # Without elections these two outlive a stopped API server.
  - |
    kind: ClusterConfiguration
    controllerManager:
      extraArgs:
        {leader-elect: "false", kube-api-qps: "500", kube-api-burst: "1000", pvclaimbinder-sync-period: 1s}
    scheduler:
      extraArgs: {leader-elect: "false"}
    etcd:
      local:
        extraArgs: {unsafe-no-fsync: "true"}
  - |
    kind: KubeletConfiguration
    kubeAPIQPS: 200
    kubeAPIBurst: 400
nodes:
  - role: control-plane
    kubeadmConfigPatches: ["{kind: InitConfiguration, nodeRegistration: {name: control}}"]
  - role: worker
    kubeadmConfigPatches: ["{kind: JoinConfiguration, nodeRegistration: {name: node1}}"]
  - role: worker
    kubeadmConfigPatches: ["{kind: JoinConfiguration, nodeRegistration: {name: node2}}"]
  - role: worker
    kubeadmConfigPatches: ["{kind: JoinConfiguration, nodeRegistration: {name: node3}}"]
  - role: worker
    kubeadmConfigPatches: ["{kind: JoinConfiguration, nodeRegistration: {name: node4}}"]
  - role: worker
    kubeadmConfigPatches: ["{kind: JoinConfiguration, nodeRegistration: {name: node5}}"]
  - role: worker
    kubeadmConfigPatches: ["{kind: JoinConfiguration, nodeRegistration: {name: node6}}"]
