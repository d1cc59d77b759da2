"""Drives the collector through random schedules, and watches it from outside, as trainers and workers would."""

import inspect
import itertools
import random
from collections import deque

import pytest

from prefetch.config.sections import Runtime
from prefetch.daemon import collector, events
from prefetch.ipc.protocol import Failure, Ready, ShardRequest


class World:
    def __init__(self, seed, make=collector.Collector):
        self.random = random.Random(seed)
        self.collector = make(Runtime(share=self.random.choice([1, 1, 2, 3]), share_wait=5))
        self.now, self.ids = 0.0, itertools.count()
        self.workers = {}  # each one's tasks
        self.retiring, self.liars = set(), set()
        self.trainers = {}
        self.memory = {}  # what each slot holds

    def feed(self, event):
        for command in self.collector.handle(event, self.now):
            match command:
                case events.Assign(worker, task):
                    assert task.slot not in self.slots_in_use(), "a slot is given out while it is in use"
                    assert worker not in self.retiring
                    self.workers[worker].append(task)
                    self.memory[task.slot] = "torn"
                case events.Free(slot):
                    assert slot not in self.slots_in_use(), "a slot is freed while it is in use"
                    self.memory.pop(slot, None)
                case events.Tell(session, reply):
                    trainer = self.trainers[session]
                    content = trainer["awaited"].pop(reply.ticket)
                    if isinstance(reply, Ready):
                        trainer["held"][reply.ticket] = reply.slot, content
                case events.Dismiss(worker):
                    assert not self.workers.pop(worker)
                case events.Distrust(worker):
                    assert worker in self.liars, "an honest worker is blamed"
        self.collector.check()
        for trainer in self.trainers.values():
            assert all(self.memory[slot] == content for slot, content in trainer["held"].values()), "a wrong shard"

    def slots_in_use(self):
        written = {task.slot for tasks in self.workers.values() for task in tasks}
        return written | {slot for trainer in self.trainers.values() for slot, _ in trainer["held"].values()}

    def pick(self, among):
        return self.random.choice(list(among)) if among else None

    def attach(self):
        if len(self.trainers) < 5:
            session, lane = next(self.ids), (self.random.choice("aab"), self.random.choice([0, 0, 1]), 2)
            self.trainers[session] = {"lane": lane, "step": 0, "tickets": 0, "awaited": {}, "held": {}}
            self.feed(events.Attached(session, *lane, frozenset([0, 3] if lane[0] == "b" else [])))

    def ask(self):
        if (session := self.pick(self.trainers)) is not None:
            trainer = self.trainers[session]
            request = ShardRequest(0, trainer["step"])
            trainer["awaited"][trainer["tickets"]] = *trainer["lane"], request
            trainer["step"] += 1
            trainer["tickets"] += 1
            self.feed(events.Asked(session, trainer["tickets"] - 1, request, self.now))

    def let_go(self, session, kind, tickets):
        for ticket in tickets:
            del self.trainers[session][kind][ticket]
        self.feed(events.Released(session, tickets))

    def release(self):
        if (session := self.pick(self.trainers)) is not None and (held := self.trainers[session]["held"]):
            self.let_go(session, "held", [self.pick(held)])

    def seek(self):
        if (session := self.pick(self.trainers)) is not None:
            self.trainers[session]["step"] = self.random.randrange(4)
            self.let_go(session, "awaited", list(self.trainers[session]["awaited"]))

    def block(self, session=None):
        session = self.pick(self.trainers) if session is None else session
        if session is not None and (awaited := self.trainers[session]["awaited"]):
            self.feed(events.Needed(session, min(awaited)))

    def crash(self, session=None):
        if (session := self.pick(self.trainers) if session is None else session) is not None:
            del self.trainers[session]
            self.feed(events.Detached(session))

    def join(self, remote=None):
        if len(self.workers) < 4 or remote is not None:
            worker = b"%d" % next(self.ids)
            self.workers[worker] = deque()
            remote = self.random.random() < 0.4 if remote is None else remote
            self.liars.update([worker] if remote and self.random.random() < 0.3 else [])
            self.feed(events.Joined(worker, remote))

    def answer(self):
        """A busy worker, whose oldest task is taken off it."""
        worker = self.pick([worker for worker, tasks in self.workers.items() if tasks])
        return worker, worker and self.workers[worker].popleft()

    def finish(self):
        worker, task = self.answer()
        if worker:
            content = "other data" if worker in self.liars else (task.stream, task.rank, task.world_size, task.request)
            self.memory[task.slot], digest = content, str(content) * task.is_audited
            self.feed(events.Finished(worker, self.random.randrange(1, 100), self.random.choice([2, 4]), digest))
        return worker

    def fail(self):
        if worker := self.answer()[0]:
            self.feed(events.Failed(worker, Failure("sample", "bad")))

    def lack_memory(self):
        if worker := self.answer()[0]:
            self.feed(events.OutOfMemory(worker, "no room"))

    def retire(self):
        if worker := self.pick(sorted(self.workers.keys() - self.retiring)):
            self.retiring.add(worker)
            self.feed(events.Retiring(worker))

    def die(self):
        if worker := self.pick(self.workers):
            del self.workers[worker]
            self.feed(events.Lost(worker, self.random.choice(["", "x.jpg"]), "was killed"))

    def wait(self):
        self.now += self.random.uniform(0, 3)
        self.feed(events.Tick(self.now))

    def run(self):
        weights = {self.ask: 12, self.finish: 9, self.release: 7, self.attach: 2, self.join: 3, self.wait: 2}
        weights |= dict.fromkeys([self.seek, self.block, self.crash, self.fail, self.retire, self.die], 1)
        weights[self.lack_memory] = 2
        for action in self.random.choices(list(weights), list(weights.values()), k=100):
            action()

        # Once the faults end, every trainer gets an answer, although none lets go of anything.
        self.join(remote=False)
        self.now += 6
        self.feed(events.Tick(self.now))
        for _ in range(100):
            for session in self.trainers:
                self.block(session)
            if not self.finish():
                break
        assert not any(trainer["awaited"] for trainer in self.trainers.values()), "a trainer waits for ever"
        for session in list(self.trainers):
            self.crash(session)
        assert self.collector.reserved == 0 and not self.memory, "memory is left behind"


@pytest.mark.parametrize("seeds", [range(750), pytest.param(range(750, 3000), marks=pytest.mark.slow)], ids=str)
def test_no_schedule_of_deaths_delays_seeks_and_releases_gives_a_wrong_shard_or_a_hang(seeds):
    for seed in seeds:
        World(seed).run()


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("if not work.holders and work.phase is not Phase.RUNNING:", "if not work.holders:", "in use"),
        ("if not work.holders and work.phase is not", "if work.phase is not", "in use|for ever"),
        ("            self._retry(work, local_only=worker.remote)", "            pass", "for ever"),
        ("            if work.phase is Phase.PARKED:", "            if False:", "for ever"),
        ("        self._free_idle(lane)\n        if not lane", "        if not lane", "left behind"),
        ("work.slot, original.slot = original.slot, work.slot", "pass", "wrong shard|in use"),
        ("if worker.remote and self._audits.is_due(worker):", "if False:", "wrong shard"),
    ],
    ids=[
        "cancel frees a busy slot",
        "one job frees a shared slot",
        "lost tasks",
        "parked for good",
        "leak",
        "a copy in the wrong slot",
        "no audit",
    ],
)
def test_the_simulation_catches_a_planted_bug_without_the_collectors_own_checks(right, wrong, symptom):
    source, mutant = inspect.getsource(collector), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), mutant)
    mutant["Collector"].check = lambda self: None
    symptoms = []
    for seed in range(400):
        try:
            World(seed, mutant["Collector"]).run()
        except Exception as error:
            symptoms.append(str(error))
            if any(word in symptoms[-1] for word in symptom.split("|")):
                break
    assert any(word in text for text in symptoms for word in symptom.split("|"))


def test_the_earliest_needed_step_goes_first_and_no_trainer_starves_another():
    machine = collector.Collector(Runtime())
    for session in (0, 1):
        machine.handle(events.Attached(session, "train", session, 2))
        for step in range(3):
            machine.handle(events.Asked(session, step, ShardRequest(0, step), 0))
    commands = [command for worker in (b"a", b"b", b"c") for command in machine.handle(events.Joined(worker))]
    assert [(c.task.request.step, c.task.rank) for c in commands] == [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]


@pytest.mark.parametrize(("shard_mb", "runs"), [(40, [8, 8, 8]), (128, [3, 3, 2, 3, 3, 2, 3, 3, 2]), (400, None)])
def test_a_worker_goes_on_with_a_video_until_a_keyframe_or_the_limit_on_memory(shard_mb, runs):
    machine, workers = collector.Collector(Runtime()), [b"%d" % number for number in range(10)]
    machine.handle(events.Attached(0, "frames", 0, 1, frozenset([0, 8, 16])))
    for worker in workers:
        machine.handle(events.Joined(worker))
    window = machine.window(machine.sessions[0])
    for ticket, size in enumerate([1, *[shard_mb << 20] * 5, 1], 100):  # the small ones are the ends of epochs
        (task,) = machine.handle(events.Asked(0, ticket, ShardRequest(ticket, 0), 0))
        (ready,) = machine.handle(events.Finished(task.worker, size, 2))
        assert (ready.reply.window - window) * shard_mb <= len(workers) * 400
    asked = [machine.handle(events.Asked(0, step, ShardRequest(0, step), 0)) for step in range(24 if runs else 10)]
    found = [len(list(steps)) for _, steps in itertools.groupby(command.worker for (command,) in asked)]
    assert found == (runs or [1] * 10)
    assert ready.reply.window >= len(workers) * max(runs) if runs else ready.reply.window == window


def steps_in(seconds, *paces, depth=2):
    """How many a trainer that never pauses gets, from a local worker and remote ones that take so long a shard."""
    machine, now, tickets = collector.Collector(Runtime(depth=depth)), 0.0, itertools.count()
    ends, awaited, ready, steps = {b"%d" % n: deque() for n in range(len(paces))}, deque(), set(), 0

    def feed(event):
        for command in machine.handle(event, now):
            if isinstance(command, events.Assign):
                own = ends[command.worker]
                own.append(max([now, *own]) + paces[int(command.worker)])
            elif isinstance(command, events.Tell):
                ready.add(command.reply.ticket)

    feed(events.Attached(0, "train", 0, 1))
    for worker in ends:
        feed(events.Joined(worker, remote=worker != b"0"))
    while now < seconds:
        while awaited and awaited[0] in ready:
            feed(events.Released(0, [awaited[0]], awaited.popleft()))
            steps += 1
        while len(awaited) < machine.window(machine.sessions[0]):
            awaited.append(next(tickets))
            feed(events.Asked(0, awaited[-1], ShardRequest(0, awaited[-1]), now))
        tick = (now // 0.25 + 1) * 0.25
        now, worker = min([(tick, b""), *((own[0], worker) for worker, own in ends.items() if own)])
        if worker:
            ends[worker].popleft()
        feed(events.Finished(worker, 1, 2 if worker == b"0" else 4, "equal") if worker else events.Tick(now))
    return steps


@pytest.mark.parametrize("pace", [0.045, 0.1, 0.6, 6, 1e9])
def test_a_slow_remote_worker_never_slows_training(pace):
    assert steps_in(60, 0.03, pace) >= 0.99 * steps_in(60, 0.03)


def test_remote_workers_that_keep_up_are_used_in_full():
    assert steps_in(30, 0.03, 0.03, 0.03, 0.03) > 3.7 * steps_in(30, 0.03)
    assert steps_in(30, 0.03, *[0.09] * 12, depth=16) > 0.85 * 5 * steps_in(30, 0.03)
