"""Rank 0 and the other ranks say these things to each other."""

from typing import TypeAlias

from msgspec import Struct

from snugllm.spec.handover import Pull, Pulled, RankMemory
from snugllm.spec.machine import Machine
from snugllm.spec.messages import FRAME_HEADER, Failed, Stop
from snugllm.spec.step import Step

HEARTBEAT = FRAME_HEADER.pack(0)
"""Each rank sends this empty frame every second, on each of its sockets."""

PATIENCE = 15
"""A rank has stalled after this many seconds without a heartbeat."""

STARTING_PATIENCE = 120
"""Start-up allows more, since loading a library from a slow disk holds up all of a process's threads."""


class Probed(Struct, frozen=True, tag=True):
    machine: Machine


class Hashed(Struct, frozen=True, tag=True):
    parts: dict[str, bytes]  # of the rank's plan


class HashedWeights(Struct, frozen=True, tag=True):
    model: str  # as the rank was given it, with any commit
    weights: bytes  # the hash of a sample


class Pinned(Struct, frozen=True, tag=True):
    has_ram_cache: bool  # unless its driver refused to pin that


class Arrived(Struct, frozen=True, tag=True):
    pass


Report: TypeAlias = Probed | Hashed | HashedWeights | Pinned | Arrived | RankMemory


class Reports(Struct, frozen=True, tag=True):
    by_rank: list[Report]


class RunStep(Struct, frozen=True, tag=True):
    step: Step


Command: TypeAlias = Reports | RunStep | Pull
Answer: TypeAlias = Report | Pulled
Ending: TypeAlias = Stop | Failed
"""This is the last message on a socket, in either direction."""
