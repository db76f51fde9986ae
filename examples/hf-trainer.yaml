# A Hugging Face `Trainer` script, with `DrawbarCallback`.
# After `pip install accelerate`, from the repository's root:
#   drawbar run examples/hf-trainer.yaml --dir checkpoints
# In a cluster, the image must hold the script, Drawbar and accelerate.
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: hf-trainer
spec:
  image: registry.example.com/team/trainer:1
  command: [python, examples/scripts/hf_trainer.py, --steps, "200"]
  workers: {count: 2}
  checkpoint: {claimName: checkpoints, everySteps: 50}
