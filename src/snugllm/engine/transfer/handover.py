"""Rank 0 passes its scheduler's leases to the server, and its pulls to every rank."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

from snugllm.engine.ranks.membership import LeadingRank
from snugllm.engine.transfer.transfers import Transfers
from snugllm.spec.commands import Answer
from snugllm.spec.handover import Leased, Pull, Pulled

TellServer: TypeAlias = Callable[[Leased | Pulled], None]
"""This sends a message to the server, from any thread."""


class Handover:
    def __init__(self, ranks: LeadingRank, transfers: Transfers, tell_server: TellServer) -> None:
        self._ranks = ranks
        self._transfers = transfers  # Peers can read this rank's memory only while it lasts.
        self._tell_server = tell_server
        self._reports: defaultdict[int, list[Pulled]] = defaultdict(list)  # by request
        self._lock = threading.Lock()
        ranks.on_answer = self._collect

    def __call__(self, message: Leased | Pull) -> None:
        if isinstance(message, Leased):
            self._tell_server(message)
        else:
            self._ranks.tell(message)
            self._transfers.pullers[message.peer].start(message, self._collect)

    def _collect(self, report: Answer) -> None:
        """Take one rank's report. The server hears of a pull once every rank is done with it."""
        assert isinstance(report, Pulled)
        with self._lock:
            reports = self._reports[report.request_id]
            reports.append(report)
            if len(reports) < self._ranks.site.ranks:
                return
            del self._reports[report.request_id]
        errors = [each.error for each in reports if each.error]
        whole = Pulled(
            request_id=report.request_id,
            size=sum(each.size for each in reports),
            seconds=max(each.seconds for each in reports),
            error=errors[0] if errors else None,
        )
        self._tell_server(whole)
