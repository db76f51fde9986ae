# Tunes a small instruction model on your conversations, with the loss on the assistant's turns.
# Each line of the data is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", ...}]}.
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: finetune-chat
spec:
  workers: {count: 1, gpusPerWorker: 1}
  checkpoint: {claimName: checkpoints, every: 5m}
  train:
    model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
    data: {files: ["/checkpoints/data/chats/*.jsonl"], format: Chat, validationFraction: 0.02}
    steps: 1000
    sequenceLength: 1024
    globalBatch: 16
    microBatch: 4
    optimizer: {learningRate: 0.0001, warmupSteps: 50}
