# A home machine with two 24 GB cards and no cluster. From the folder that holds texts/:
#   drawbar run two-cards.yaml --dir checkpoints
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: two-cards
spec:
  workers: {count: 1, gpusPerWorker: 2}
  checkpoint: {claimName: checkpoints, every: 10m, keepLast: 2}
  train:
    model: {pretrained: Qwen/Qwen2.5-1.5B}
    data: {files: ["texts/**/*.txt"], validationFraction: 0.02}
    steps: 500
    sequenceLength: 1024
    globalBatch: 16
    microBatch: 2
    optimizer: {learningRate: 0.00002, warmupSteps: 20}
    sharding: Full
    activationCheckpointing: true
