"""Rank 0's part in a save: it hands out the work, and writes the manifest when all is on disk."""

import datetime
import json
from pathlib import Path
from typing import Any

from drawbar.checkpoint.errors import Damaged, StorageError, UnsupportedState
from drawbar.checkpoint.holdings import Holdings, read_description
from drawbar.checkpoint.manifest import FileRecord, Manifest, TensorRecord, tensors_json, write_manifest
from drawbar.checkpoint.meshes import Doubtful, on_several_meshes, require_replicas
from drawbar.checkpoint.plan import assign, find_differing, shares
from drawbar.checkpoint.routes import weakest
from drawbar.checkpoint.values import merge
from drawbar.checkpoint.verification import check_sizes


class Coordinator:
    """Keeps the plan for as long as the ranks hold the same tensors."""

    def __init__(self, ranks: int) -> None:
        self._ranks = range(ranks)
        self._holdings: dict[int, Holdings] = {}
        self._differing: list[tuple[str, ...]] | None = None
        self._tensors: dict[str, TensorRecord] = {}
        self._tensors_json = ""
        self._doubtful: Doubtful = {}
        self._per_rank: list[str] = []
        self._differing_keys: list[str] = []

    def orders(self, offers: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Answers each offer. `holdings` and `share` are None if unchanged since the last save."""
        self._per_rank = offers[0]["per_rank"]
        if any(set(offer["per_rank"]) != set(self._per_rank) for offer in offers):
            raise UnsupportedState("the ranks name different keys in per_rank")
        known = {catalogue.text: catalogue for catalogue, _ in self._holdings.values()}
        for rank, offer in enumerate(offers):
            if offer["holdings"] is not None:
                self._holdings[rank] = read_description(offer["holdings"], known)
                self._differing = None
        holdings = [self._holdings[rank] for rank in self._ranks]
        catalogues = [held.catalogue for held in holdings]
        differing = find_differing(catalogues, [offer["prints"] for offer in offers])
        new_shares: list[dict[str, Any] | None] = [None] * len(offers)
        if differing != self._differing:
            self._tensors = assign(holdings, differing)
            self._tensors_json = tensors_json(self._tensors)
            self._differing = differing
            self._doubtful = on_several_meshes(catalogues)
            new_shares = [
                {**share, "doubtful": self._doubtful.get(catalogue)}
                for share, catalogue in zip(shares(self._tensors, catalogues), catalogues, strict=True)
            ]

        keys = dict.fromkeys(key for offer in offers for key in offer["trees"])
        own_keys = [key for key in keys if len({offer["trees"].get(key) for offer in offers}) > 1]
        self._differing_keys = own_keys
        return [
            {"share": new_shares[rank], "own_tensors": differing[rank], "own_keys": own_keys}
            for rank in self._ranks
        ]

    def compare_meshes(self, prints: list[str]) -> list[None]:
        require_replicas([self._holdings[rank] for rank in self._ranks], self._doubtful, prints)
        return [None] * len(prints)

    def write_manifest(
        self, folder: Path, reports: list[dict[str, Any]], step: int | None, metadata: str, has_files: bool
    ) -> Manifest:
        files = {name: FileRecord(*record) for report in reports for name, record in report["files"].items()}
        shards = [report["shard"] for report in reports]
        try:
            check_sizes(folder, {name: files[name] for name in shards})
        except Damaged as error:
            raise StorageError(
                f"{error}: either the ranks do not share this folder, or it was moved during the save"
            ) from None
        trees: dict[str, list[Any]] = {}
        for report in reports:
            for key, text in report["trees"].items():
                trees.setdefault(key, []).append(json.loads(text))
        differing = [*self._differing_keys, *(key for report in reports for key in report["differing"])]
        manifest = Manifest(
            step=step,
            time=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            io=weakest([report["io"] for report in reports]),
            metadata=json.loads(metadata),
            shards=shards,
            files=files,
            has_files=has_files,
            per_rank=self._per_rank,
            differing=list(dict.fromkeys(differing)),
            state={key: merge(versions) for key, versions in trees.items()},
            tensors=self._tensors,
        )
        write_manifest(folder, manifest, self._tensors_json)
        return manifest
