# A Lightning script, with `DrawbarCallback`.
# After `pip install lightning`, from the repository's root:
#   drawbar run examples/lightning.yaml --dir checkpoints
# In a cluster, the image must hold the script, Drawbar and lightning.
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: lightning
spec:
  image: registry.example.com/team/trainer:1
  command: [python, examples/scripts/lightning_trainer.py, --steps, "200"]
  workers: {count: 2}
  checkpoint: {claimName: checkpoints, everySteps: 50}
