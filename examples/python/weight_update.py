"""Updates a model's weights from one trainer to several workers. One of them dies half-way, and rejoins.

Each worker lends its tensors once. The trainer then writes each version into all of them at once, and each worker
checks what it got.
"""

import argparse
import multiprocessing
import os
from multiprocessing.process import BaseProcess

import numpy as np
from numpy.typing import NDArray

import udapl

SHAPES = {f"layers.{layer}.{part}": (256, 64 * (1 + layer % 4)) for layer in range(16) for part in ("up", "down")}
STEPS = 6
FATAL_STEP = 2


def new_model() -> dict[str, NDArray[np.float32]]:
    return {name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()}


def work(name: str, trainer_address: str, dies: bool) -> None:
    model = new_model()
    with udapl.Agent(name=name) as agent:
        trainer, loans = agent.connect(trainer_address), agent.register(model).lend(writable=True)
        trainer.send(bytes(loans.descriptor))
        for notification in iter(trainer.notification, None):
            step = int(notification)
            if dies and step == FATAL_STEP:
                os._exit(1)
            if not all((tensor == step + place).all() for place, tensor in enumerate(model.values())):
                raise SystemExit(f"{name}: a tensor of step {step} arrived wrong")
            trainer.send(b"loaded")


class Trainer:
    def __init__(self, agent: udapl.Agent) -> None:
        self.model = new_model()
        self.weights, self.listener = agent.register(self.model), agent.listen("127.0.0.1:0")
        self.updates: dict[udapl.Peer, udapl.Batch] = {}
        self.processes: dict[str, BaseProcess] = {}

    def start_worker(self, name: str, dies: bool = False) -> None:
        context = multiprocessing.get_context("spawn")
        self.processes[name] = context.Process(target=work, args=(name, self.listener.address, dies), daemon=True)
        self.processes[name].start()

    def admit_worker(self) -> None:
        worker = self.listener.accept(timeout=60)
        theirs = udapl.DescriptorSet(worker.notification(timeout=60) or b"")
        self.updates[worker] = udapl.Batch.write(self.weights, theirs)

    def train(self, step: int) -> None:
        """Stands in for an optimiser."""
        for place, tensor in enumerate(self.model.values()):
            tensor[:] = step + place

    def update(self, step: int, workers: list[udapl.Peer]) -> list[udapl.Peer]:
        """Returns the workers that were lost."""
        transfers = [worker.start(self.updates[worker], notify=b"%d" % step, timeout=60) for worker in workers]
        lost = []
        for worker, transfer in zip(workers, transfers, strict=True):
            try:
                transfer.wait()
                if worker.notification(timeout=60) != b"loaded":
                    raise SystemExit(f"{worker.name} has left")
            except udapl.PeerLostError as error:
                print(f"step {step}: {error}")
                lost.append(worker)
                del self.updates[worker]
        return lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=3, help="how many (3)")
    count = parser.parse_args().workers
    with udapl.Agent(name="trainer") as agent:
        trainer = Trainer(agent)
        for number in range(count):
            trainer.start_worker(f"worker {number}", dies=number == 0)
        for _ in range(count):
            trainer.admit_worker()
        for step in range(STEPS):
            trainer.train(step)
            behind = list(trainer.updates)
            while lost := trainer.update(step, behind):
                kept = set(trainer.updates)
                for worker in lost:
                    trainer.start_worker(worker.name)
                    trainer.admit_worker()
                behind = [worker for worker in trainer.updates if worker not in kept]
            print(f"step {step}: {len(trainer.updates)} workers have {len(SHAPES)} tensors")
    for process in trainer.processes.values():
        process.join()
    raise SystemExit(any(process.exitcode for process in trainer.processes.values()))


if __name__ == "__main__":
    main()
