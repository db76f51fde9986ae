# Trains a model from random weights on 8 nodes. It goes on with 4 or 6 while no more can be had.
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: pretrain
spec:
  workers: {count: 8, min: 4, multipleOf: 2, spares: 1, gpusPerWorker: 8}
  checkpoint: {claimName: checkpoints, every: 15m, keepEverySteps: 10000}
  train:
    model:
      config:
        model_type: llama
        hidden_size: 2048
        intermediate_size: 8192
        num_hidden_layers: 16
        num_attention_heads: 32
        num_key_value_heads: 8
    data:
      files: ["/checkpoints/data/web/*.jsonl.gz"]
      tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
      validationFraction: 0.001
    steps: 20000
    sequenceLength: 2048
    globalBatch: 384
    microBatch: 4
    optimizer: {learningRate: 0.0004, warmupSteps: 1000, betas: [0.9, 0.95]}
    compile: true
