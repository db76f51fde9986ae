"""Names that the operator, the runtime and users share."""

GROUP = "drawbar.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainingJob"
PLURAL = "trainingjobs"

JOB_LABEL = f"{GROUP}/job"
WORKER_LABEL = f"{GROUP}/worker"
SPARE = "spare"  # the worker label of a pod that has no index yet
CHECKPOINT_REQUEST_ANNOTATION = f"{GROUP}/checkpoint-request"
REVISION_ANNOTATION = f"{GROUP}/revision"
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
SCHEDULING_GATE = f"{GROUP}/gang"

NVLINK_SIZE_LABEL = f"{GROUP}/nvlink-size"
P2P_LABEL = f"{GROUP}/p2p"
GDS_LABEL = f"{GROUP}/gds"
GPU_RESOURCE = "nvidia.com/gpu"

CONTAINER = "trainer"
VOLUME_ROOT = "/checkpoints"
TOKEN_AUDIENCE = f"{GROUP}/agent"

# What an agent is started with.
OPERATOR_ENV = "DRAWBAR_OPERATOR"  # host:port, or unix:PATH under `drawbar run`
OPERATOR_CA_ENV = "DRAWBAR_OPERATOR_CA"  # PEM text
OPERATOR_TLS_NAME = "drawbar-operator"  # the name in the certificate, whatever the Service is called
TOKEN_FILE_ENV = "DRAWBAR_TOKEN_FILE"

# What ranks are started with, beside torchrun's variables.
CHECKPOINT_DIR_ENV = "DRAWBAR_CHECKPOINT_DIR"
ATTEMPT_ENV = "DRAWBAR_ATTEMPT"
CHECKPOINTING_ENV = "DRAWBAR_CHECKPOINTING"  # a `wire.Checkpointing`, for ranks with no agent
TRAIN_ENV = "DRAWBAR_TRAIN"  # `spec.train` as JSON
GPUS_ENV = "DRAWBAR_GPUS_PER_WORKER"
SIMULATED_GPUS_ENV = "DRAWBAR_SIMULATED_GPUS"  # "1": ranks that asked for GPUs train on the CPU
