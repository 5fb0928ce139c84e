"""What is compared, and the results."""

from tfbuild.machine.model import Machine
from tfbuild.records import SCHEMA, Record
from tfbuild.wheels.manifest import Manifest

HEADLINE = "inception-v3"  # The default workload, and the first that a report shows.


class Options(Record, frozen=True):
    batch_size: int | None = None
    threads: int | None = None
    precision: str = "float32"
    layout: str = "NHWC"
    device: str = "auto"
    mode: str | None = None
    data: str | None = None
    model: str | None = None
    script: str | None = None
    budget: float = 60  # Seconds for each workload.
    profile: bool = False


class Side(Record, frozen=True):
    name: str
    python: str
    runtime: str  # tensorflow or lite
    baseline: str | None = None  # The side that it is measured against. None for a baseline.
    variables: dict[str, str] = {}
    on_gpu: bool = False
    model: str | None = None  # In place of the one in the options.
    tolerance: float | None = None
    manifest: Manifest | None = None
    obstacle: str | None = None  # Why it is known not to run here.
    has_kernels: bool = False  # It is a quick wheel, or a full wheel with its add-on.


class Figures(Record, frozen=True):
    """Of one side, for one case."""

    speed: float | None = None
    device: str | None = None
    import_seconds: float | None = None
    first_step_seconds: float | None = None
    peak_memory: int | None = None
    profile: dict[str, float] = {}
    kernel_share: float | None = None  # Of the profile's time, the part in the quick wheel's kernels.


class Result(Record, frozen=True):
    workload: str
    mode: str
    candidate: str
    baseline: str
    verdict: str
    case: str | None = None  # None for a whole workload.
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    rounds: int = 0
    unit: str | None = None
    own: Figures = Figures()
    stock: Figures = Figures()
    outputs_agree: bool | None = None
    error: float | None = None
    detail: str | None = None
    is_failure: bool = False  # It could not be run, and not just because stock cannot run on this CPU.
    gradient_error: float | None = None  # Of a Keras model's first training step.

    @property
    def title(self) -> str:
        return f"{self.workload}: {self.case}" if self.case else self.workload


class Contestant(Record, frozen=True):
    name: str
    manifest: Manifest | None


class Comparison(Record, frozen=True):
    results: tuple[Result, ...]
    machine: Machine
    sides: tuple[Contestant, ...]
    options: Options
    warnings: tuple[str, ...]
    created: str
    schema: int = SCHEMA
