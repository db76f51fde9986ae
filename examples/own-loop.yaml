# Your own PyTorch loop, under `drawbar.Run`.
# After `pip install torchdata`, from the repository's root:
#   drawbar run examples/own-loop.yaml --dir checkpoints
# In a cluster, the image must hold the script, Drawbar and torchdata.
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: own-loop
spec:
  image: registry.example.com/team/trainer:1
  command: [python, examples/scripts/run_loop.py, --steps, "200"]
  workers: {count: 2}
  checkpoint: {claimName: checkpoints, everySteps: 50}
