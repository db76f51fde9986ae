# A tiny Llama learns the sample text that the image already holds: nothing to download or mount.
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: quickstart
spec:
  workers: {count: 3, gpusPerWorker: 2, ranksPerWorker: 1}
  checkpoint: {claimName: checkpoints, everySteps: 100}
  train:
    model:
      config: {model_type: llama, hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 172}
    data: {sample: true}
    steps: 1200
    sequenceLength: 64
    globalBatch: 12
    optimizer: {learningRate: 0.003, warmupSteps: 50}
    validation: {everySteps: 200, batches: 10}
