import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

VERSION: str
HAS_CUDA: bool
REPLICA_ARRAYS: list[str]

class Options:
    servers: list[str]
    job: str
    run: str
    rank: int
    world_size: int
    slice: int
    num_slices: int
    max_grad_norm: float
    density: float
    grain: int
    compression: float
    method: str
    method_options: dict[str, str]
    topology: str
    wire: str
    warmup_steps: int
    warmup_density: float
    timeout: float
    heartbeat_timeout: float
    close_timeout: float
    key: str
    server_keys: str
    server_ranks: list[int]
    threads: int
    elastic: bool
    min_workers: int
    grace: float
    def with_defaults_of_hook(self) -> Options: ...

def options_from_environment() -> dict[str, str]: ...
def number_from_environment(variable: str, /) -> int | None: ...
def launcher_number(name: str, /) -> int | None: ...

class ServerOptions:
    listen: str
    metrics_listen: str
    key: str
    allowed_keys: str
    keys_share_jobs: bool
    insecure: bool
    max_jobs: int
    max_buffered_bytes: int

class StepStats:
    @property
    def step(self) -> int: ...
    @property
    def skipped(self) -> bool: ...
    @property
    def selected(self) -> int: ...
    @property
    def target(self) -> int: ...
    @property
    def density(self) -> float: ...
    @property
    def threshold(self) -> float: ...
    @property
    def load(self) -> int: ...
    @property
    def gradient_norm(self) -> float: ...
    @property
    def mesh_rounds(self) -> int: ...
    @property
    def mesh_words(self) -> int: ...
    @property
    def sent_bytes(self) -> int: ...
    @property
    def received_bytes(self) -> int: ...
    @property
    def blocked_seconds(self) -> float: ...
    @property
    def busy_seconds(self) -> float: ...
    @property
    def select_seconds(self) -> float: ...
    @property
    def hidden_seconds(self) -> float: ...
    @property
    def exposed_seconds(self) -> float: ...
    @property
    def distance(self) -> float: ...
    @property
    def workers(self) -> int: ...
    def _of_slices(self, selected: int, num_slices: int, vector_size: int, /) -> StepStats: ...

class State:
    rank: int
    world_size: int
    method: str
    step: int
    threshold: float
    partition_begin: int
    partition_end: int
    method_state: list[int]
    slice: int
    num_slices: int
    grain: int
    @staticmethod
    def portable(states: Sequence[State], /) -> State: ...
    def add_residual(self, name: str, values: NDArray[np.float32]) -> None: ...
    def take_residuals(self) -> dict[str, NDArray[np.float32]]: ...

class OptimizerSettings:
    learning_rate: float
    momentum: float
    nesterov: bool

HOOK_COMPRESSION: float
AUTO_COMPRESSION: float

def density_of(options: Options) -> float: ...
def adapt_sgd(dense: OptimizerSettings, options: Options) -> OptimizerSettings: ...
def adapt_adam(dense: OptimizerSettings, options: Options) -> OptimizerSettings: ...

class Watch(enum.Enum):
    NOTHING = 0
    HANDLERS = 1
    SIGINT = 2

class Client:
    def __init__(self, options: Options, tensors: Sequence[tuple[str, int]]) -> None: ...
    def push(
        self, tensors: Sequence[int], what: str, capsule: object, stream: int, weights: bool
    ) -> None: ...
    def needs_weights(self) -> bool: ...
    def push_all(self, arrays: list[object], stream: int) -> bool: ...
    def format(self) -> tuple[float, int, str]: ...
    def start(self) -> None: ...
    def wait(self, watch: Watch) -> StepStats: ...
    def cancel_step(self) -> None: ...
    def close(self, failure: str, /) -> None: ...
    def mark_unused(self, tensor: int, /) -> None: ...
    def set_gradient_norm(self, norm: float, /) -> None: ...
    def set_loss_scale(self, scale: float, /) -> None: ...
    def residual(self, name: str, /) -> NDArray[np.float32]: ...
    def leave(self) -> None: ...
    def save_progress(self) -> State: ...
    def save_state(self) -> State: ...
    def load_state(self, state: State, /) -> None: ...

class ReplicaOptions(Options):
    send: str
    pace: str
    samples: float
    max_megabits: float
    layout: list[str]
    every: int
    delay: int
    round_trips: int
    look_ahead: float
    outer_lr: float
    outer_momentum: float
    scale_outer_lr: bool
    trend: float
    decay: float
    starts_later: bool
    syncs_edits: bool
    started: int
    offload: bool
    check_replicas: bool
    def join_site(self, rank: int, size: int, host: str, patience: float, /) -> None: ...

class GradientNotes:
    loss_scale: float
    norm: float | None
    unused: list[bool]
    settings: bytes

class Changes:
    usual: float
    unjudged: float
    broken: bool
    edits: int

class ReplicaState:
    send: str
    step: int
    due: int
    job: str
    job_id: int
    changes: Changes
    advance_rate: float
    selection: bytes
    rows_dealt: int
    share: float
    site_rank: int
    site_size: int
    exchange: State
    @staticmethod
    def portable(states: Sequence[ReplicaState], /) -> ReplicaState: ...
    def add_tensor(self, name: str, arrays: Sequence[NDArray[np.float32] | None], /) -> None: ...
    def take_arrays(self) -> dict[str, dict[str, NDArray[np.float32]]]: ...

class Outcome(enum.Enum):
    NOTHING = 0
    STARTED = 1
    MOVED = 2
    REVERTED = 3
    EDITED = 4

class Merge(enum.Enum):
    SPARSE = 0
    FIRST = 1
    MEAN = 2

class Part(enum.Enum):
    BULK = 0
    STEP = 1
    WHOLE = 2

_Exported = Sequence[tuple[str, object, int]]

class Replica:
    def __init__(
        self,
        options: ReplicaOptions,
        names: list[str],
        weights: _Exported,
        parts: Sequence[tuple[int, NDArray[np.uint64]] | None],
        handover: object,
        notes: object,
        gather: object,
        /,
    ) -> None: ...
    def rebind(self, weights: _Exported, /) -> None: ...
    def before_step(self, gradients: _Exported, notes: GradientNotes, /) -> StepStats: ...
    def after_step(self) -> Outcome: ...
    def limit_rates(self, rates: list[float], /) -> list[float]: ...
    def set_samples(self, samples: float, /) -> None: ...
    def draw_rows(self, count: int, most_ahead: int, /) -> tuple[int, int]: ...
    def begin_sync(self, merge: Merge, last: bool, asks_to_stop: bool, /) -> None: ...
    def end_sync(self) -> bool: ...
    def save_progress(self) -> ReplicaState: ...
    def save_array(self, tensor: int, kind: int, /) -> NDArray[np.float32]: ...
    def restart(self) -> None: ...
    def show_shared_weights(self) -> None: ...
    def show_own_weights(self) -> None: ...
    def save_state(self) -> ReplicaState: ...
    def save_portable_state(self) -> ReplicaState: ...
    def load_state(self, state: ReplicaState, /) -> None: ...
    def broadcast(self, values: NDArray[np.uint8], /) -> None: ...
    def average(self, values: NDArray[np.float32], /) -> None: ...
    def progress(self) -> tuple[int, StepStats | None, int, int, int, int, bool, bool, int]: ...
    def format(self) -> tuple[float, int, str, str]: ...
    def leave(self) -> None: ...
    def close(self, failure: str, /) -> None: ...

class Server:
    def __init__(self, options: ServerOptions) -> None: ...
    @property
    def address(self) -> str: ...
    @property
    def metrics_address(self) -> str: ...
    def close(self) -> None: ...

def generate_keys() -> tuple[str, str]: ...
def main(arguments: Sequence[bytes]) -> int: ...
