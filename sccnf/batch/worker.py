"""Answering pieces that come as parcels, in this process or in one of the crew's."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import torch

from sccnf.batch.answerer import Answerer, Request, Share
from sccnf.batch.crew import serve
from sccnf.batch.shards import from_parcel
from sccnf.devices import HOST
from sccnf.files.saved import Saved
from sccnf.guide import storage
from sccnf.guide.training import Trained
from sccnf.results.shapes import Shapes
from sccnf.results.store import pack, unpack


def guide_parcel(trained: Trained) -> bytes:
    saved = storage.to_saved(trained)
    return pack(saved.settings, {name: x.cpu().numpy() for name, x in saved.tensors.items()})


def open_guide(parcel: bytes, device: torch.device) -> Trained:
    settings, arrays = unpack(parcel)
    return storage.from_saved(
        Saved(storage.KIND, settings, {k: torch.tensor(x, device=HOST) for k, x in arrays.items()}), device
    )


def setup_parcel(answerer: Answerer) -> bytes:
    header = {"shapes": asdict(answerer.shapes), "request": asdict(answerer.request)}
    return pack(header, {"guide": np.frombuffer(guide_parcel(answerer.trained), np.uint8)})


def task_parcel(piece: bytes, share: Share) -> bytes:
    return pack(asdict(share), {"piece": np.frombuffer(piece, np.uint8)})


def answer_task(answerer: Answerer, task: bytes, advance: Callable[[int], object] = lambda _: None) -> bytes:
    share, arrays = unpack(task)
    table = from_parcel(arrays["piece"].tobytes(), answerer.trained.posterior.runtime.device)
    return answerer(table, Share(**share), advance).to_parcel()


def _prepare(setup: bytes) -> Callable[[bytes], bytes]:
    header, arrays = unpack(setup)
    trained = open_guide(arrays["guide"].tobytes(), HOST)
    answerer = Answerer(trained, Shapes.from_dict(header["shapes"]), Request(**header["request"]))
    return lambda task: answer_task(answerer, task)


if __name__ == "__main__":
    serve(_prepare)
