# Full fine-tuning of an 8B model on two nodes of 8 H100s, joined by RDMA.
# The model is gated: kubectl create secret generic hugging-face --from-literal=token=hf_...
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: llama-8b
spec:
  env:
    - name: HF_TOKEN
      valueFrom: {secretKeyRef: {name: hugging-face, key: token}}
  workers:
    count: 2
    gpusPerWorker: 8
    resources:
      # The RDMA resource's name depends on the cluster: see `kubectl describe node`.
      limits: {cpu: 64, memory: 512Gi, rdma/ib: 8}
  placement:
    nvlink: Required
    gpuProducts: [NVIDIA-H100-80GB-HBM3]
    within: block
  podTemplate:
    spec:
      containers:
        - name: trainer
          # RDMA pins memory, and only root keeps an added capability.
          securityContext: {runAsUser: 0, runAsNonRoot: false, capabilities: {add: [IPC_LOCK]}}
          volumeMounts: [{name: data, mountPath: /data, readOnly: true}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: datasets}}]
  checkpoint: {claimName: checkpoints, every: 15m, keepLast: 2}
  train:
    model: {pretrained: meta-llama/Llama-3.1-8B-Instruct}
    data: {files: ["/data/chats/*.parquet"], format: Chat, validationFraction: 0.01}
    steps: 2000
    sequenceLength: 4096
    globalBatch: 64
    microBatch: 2
    optimizer: {learningRate: 0.00001, warmupSteps: 100, weightDecay: 0}
    sharding: Hybrid
    activationCheckpointing: true
