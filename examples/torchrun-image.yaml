# An image that knows nothing of Drawbar. torchrun finds its peers through the PET_* variables.
# The script saves and resumes by itself, in the folder that DRAWBAR_CHECKPOINT_DIR names.
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata:
  name: torchrun-image
spec:
  image: registry.example.com/team/trainer:1
  launch: PerPod
  command: [torchrun, train.py, --output, $(DRAWBAR_CHECKPOINT_DIR)]
  workers: {count: 2, gpusPerWorker: 8}
  checkpoint: {claimName: checkpoints}
