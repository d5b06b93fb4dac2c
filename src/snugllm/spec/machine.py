"""The hardware that a plan is made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str  # for people only: no decision may depend on it
    arch: str  # as in sm_89 or gfx942
    shared_memory: int  # the most that one block may ask for
    multiprocessors: int
    memory: int
    free_memory: int


@dataclass(frozen=True)
class Machine:
    gpu: Gpu | None  # None runs the model on the CPU
    host_memory: int  # what this process may still use
