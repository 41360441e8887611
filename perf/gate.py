"""The regression gate: times and peak memory, as ratios to FSDP2's in the same run."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean

import torch

from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.ranks import shared_card
from perf.contenders import OURS, RIVAL
from perf.instruments import Rig
from perf.ratios import Ratio

FORMAT = 1
BASELINES = Path(__file__).with_name("baselines.json")
TIE = 1.02  # where both engines do the same work, as on one rank, either may come out ahead
DRIFT = 1.05  # between runs, beyond the noise that each sees within itself
AIM = 1 / 1.1  # of the time, where copies and host time matter; reported, and not enforced
NOISIEST = 1.5  # from one end of an interval to the other; wider, and it could hide a regression


def rigs(device, cards, *, timed=False):
    """By name, the arrangements of ranks that a machine with so many GPUs offers.

    A name has the backend in it, and so has each baseline. Ranks on one card take turns on it and
    talk by socket, so their memory counts, but they are left out of what is `timed`.
    """
    rig = Rig(device)
    found = {"fake-8": replace(rig, world=8, fake=True)}  # copies, host time and memory alone
    if device == "cpu":
        return {"gloo-2": rig, **found}
    backend = devices.backend(device)
    found[f"{backend}-1"] = replace(rig, world=1)
    if cards > 1:
        found[f"{backend}-{cards}"] = replace(rig, world=cards)
    elif not timed:
        found[f"{shared_card(device).backend}-2-on-one-card"] = replace(rig, world=2)
    return found


def time_ratio(rig, job, ours, rival, seconds):
    times = rig.step_times(job, {OURS: ours, RIVAL: rival}, seconds)
    return Ratio.of(times[OURS], times[RIVAL])


def memory_ratio(rig, job, ours, rival):
    peaks = rig.peak_memory(job, {OURS: ours, RIVAL: rival}, launches=2)
    return Ratio.of(peaks[OURS], peaks[RIVAL])


def grouped_ratios(speed_ups, groups):
    """By group, the geometric mean in each round of its jobs' times over FSDP2's."""
    found = {}
    for group in dict.fromkeys(groups.values()):
        jobs = [speed_ups[name] for name in groups if groups[name] == group]
        means = list(map(geometric_mean, zip(*jobs, strict=False)))
        found[group] = Ratio.of([1] * len(means), means)
    return found


def objections(ratio, baseline=None, most=TIE):
    """Why a ratio to FSDP2 fails the gate. Only what lies beyond the measured noise counts."""
    found = []
    if ratio.low > most:
        found.append(f"{ratio} times FSDP2's, and must not exceed it")
    if baseline is not None and _rise_beyond_noise(ratio, baseline) > DRIFT:
        found.append(f"{ratio} times FSDP2's, up from the recorded {baseline}")
    limit = most if baseline is None else min(most, baseline.high * DRIFT)
    if not found and ratio.high > max(limit, ratio.low * NOISIEST):
        found.append(f"{ratio} is too noisy to judge: use a quieter machine, or more --effort")
    return found


def _rise_beyond_noise(ratio, baseline):
    """The two runs' noise is independent, so it adds in quadrature."""
    noise = math.hypot(
        math.log(ratio.median / ratio.low), math.log(baseline.high / baseline.median)
    )
    return ratio.median / baseline.median / math.exp(noise)


@dataclass(frozen=True)
class Baselines:
    """The ratios recorded for one device model."""

    model: str
    path: Path = BASELINES

    def get(self, name):
        entry = self._read()["devices"].get(self.model, {}).get(name)
        return entry and Ratio(*(entry[field] for field in Ratio._fields))

    def judge(self, name, ratio, *, record=False, most=TIE):
        """The objections. With `record`, a ratio that FSDP2 alone allows becomes the baseline."""
        found = objections(ratio, None if record else self.get(name), most)
        if record and not found:
            stored = self._read()
            entry = {field: round(value, 4) for field, value in ratio._asdict().items()}
            entries = stored["devices"].setdefault(self.model, {})
            entries[name] = {**entry, "torch": torch.__version__}
            draft = self.path.with_suffix(".partial")
            draft.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
            draft.replace(self.path)
        return found

    def _read(self):
        stored = json.loads(self.path.read_text())
        if stored.get("format") != FORMAT:
            raise ValueError(f"{self.path} has format {stored.get('format')}, not {FORMAT}")
        return stored
