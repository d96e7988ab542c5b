"""`pretrain plan` takes these flags beside the training flags."""

from dataclasses import dataclass
from typing import Literal

from pretrain.config.flags import Flags
from pretrain.config.spec import above, at_least, flag
from pretrain.planning.gpus import Gpu, gpu_named


@dataclass(frozen=True)
class Machines:
    """Machines to plan for"""

    device: Literal["gpu", "cpu"] = flag("gpu", "With cpu, --num_gpus counts ranks and their memory is the host's.")
    num_gpus: int = flag(1, "GPUs in the whole job.", at_least(1, up_to=2**20))
    gpu: str = flag("a100", "The GPU's name, such as h100 or what nvidia-smi prints.")
    gpu_memory_gb: float | None = flag(None, "Memory of one GPU; else that of --gpu.", above(0))
    gpus_per_node: int = flag(8, "GPUs in one machine.", at_least(1))
    host_memory_gb: float | None = flag(None, "Memory of one machine; else any amount fits.", above(0))
    gpu_tflops: float | None = flag(None, "Peak TFLOP/s; else that of --gpu, or 0.15 on a CPU.", above(0))
    efficiency: float = flag(0.35, "Share of that peak which the model reaches.", above(0, up_to=1))
    link_gb_per_second: float | None = flag(None, "Between the GPUs of one machine; else that of --gpu.", above(0))
    network_gb_per_second: float = flag(25.0, "Between machines, for each machine.", above(0))
    offload_gb_per_second: float = flag(12.0, "Between a GPU and its host.", above(0))
    gpu_hour_price: float = flag(2.0, "Price of one GPU for an hour, in any currency.", at_least(0))

    @property
    def card(self) -> Gpu:
        return gpu_named(self.gpu)

    @property
    def memory_gb(self) -> float:
        return self.gpu_memory_gb or self.card.memory_gb

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def ranks_per_node(self) -> int:
        return min(self.num_gpus, self.gpus_per_node)

    @property
    def nodes(self) -> int:
        return -(-self.num_gpus // self.gpus_per_node)

    def peak_tflops(self, dtype: str) -> float:
        return self.gpu_tflops or (
            0.15 if self.is_cpu else self.card.fp32_tflops if dtype == "fp32" else self.card.tflops
        )


@dataclass(frozen=True)
class PlanOptions:
    """Plan"""

    mean_length: float | None = flag(None, "Tokens in a sequence; else judged from a local corpus.", at_least(1))
    corpus_tokens: int | None = flag(None, "Tokens in the corpus; else judged from a local corpus.", at_least(1))
    workers: int = flag(1, "Processes of `pretrain prepare`.", at_least(1))
    json: bool = flag(False, "Print the plan as JSON, with each term of its memory.")


@dataclass(frozen=True)
class PlanFlags(Flags, PlanOptions, Machines):
    pass
