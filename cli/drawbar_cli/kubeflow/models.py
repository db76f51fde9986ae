"""The parts of a PyTorchJob that have a meaning in Drawbar. The rest is kept as each model's extras."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

Json = dict[str, Any]


class Part(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, raw: Any) -> Any:
        return (
            {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else raw
        )

    @property
    def rest(self) -> Json:
        return dict(self.model_extra or {})


class Variable(Part):
    name: str


class Resources(Part):
    limits: Json = {}
    requests: Json = {}


class Container(Part):
    name: str
    image: str
    command: list[str] = []
    args: list[str] = []
    env: list[Variable] = []
    resources: Resources = Resources()


class PodSpec(Part):
    containers: Annotated[list[Container], Field(min_length=1)]
    priority_class_name: str | None = None


class Metadata(Part):
    name: str | None = None
    generate_name: str | None = None
    namespace: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Template(Part):
    metadata: Metadata = Metadata()
    spec: PodSpec


class Replicas(Part):
    replicas: Annotated[int, Field(ge=0)] = 1
    restart_policy: str = "OnFailure"
    template: Template


class ElasticPolicy(Part):
    min_replicas: int | None = None
    max_replicas: int | None = None
    max_restarts: int | None = None
    n_proc_per_node: int | None = None


class SchedulingPolicy(Part):
    priority_class: str | None = None


class RunPolicy(Part):
    backoff_limit: int | None = None
    active_deadline_seconds: int | None = None
    ttl_seconds_after_finished: int | None = None
    suspend: bool = False
    scheduling_policy: SchedulingPolicy = SchedulingPolicy()


class Spec(Part):
    pytorch_replica_specs: dict[Literal["Master", "Worker"], Replicas]
    nproc_per_node: str | int | None = None
    elastic_policy: ElasticPolicy = ElasticPolicy()
    run_policy: RunPolicy = RunPolicy()


class PyTorchJob(Part):
    metadata: Metadata
    spec: Spec
