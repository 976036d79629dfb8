import subprocess
import sys

import numpy as np
import pytest

import gradatim as gd

OPTIMIZERS = {
    "Adam": {"lr": 0.01, "schedule": gd.optim.schedules.cosine(20), "clip_norm": 0.5},
    "LBFGS": {"history_size": 4},
    "SSBroyden": {},
    "SOAP": {"precondition_frequency": 3},
    "LevenbergMarquardt": {},
}


class Study:
    def __init__(self, name):
        self.net = gd.nn.MLP([1, 6, 1])
        self.optimizer = getattr(gd.optim, name)(self.net.parameters(), **OPTIMIZERS[name])

    def loss(self, x):
        misfit = self.net(x) - gd.sin(3 * x)
        squares = not isinstance(self.optimizer, gd.optim.LevenbergMarquardt)
        return gd.mean(misfit**2) if squares else misfit

    def train(self, steps):
        if hasattr(self.optimizer, "run"):
            self.optimizer.run(self.loss, gd.linspace(-1, 1, 40)[:, None], max_iter=steps)
            return
        step = gd.jit(lambda: self.optimizer.minimize(self.loss(gd.random.normal(0, 1, (40, 1)))))
        for _ in range(steps):
            step()

    def save(self, path):
        gd.save([self.net.state_dict(), self.optimizer.state_dict(), gd.random.get_state()], path)

    def load(self, path):
        weights, state, stream = gd.load(path)
        self.net.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        gd.random.set_state(stream)


def test_a_run_resumed_in_a_new_process_matches_bit_for_bit(tmp_path):
    whole = {}
    for name in OPTIMIZERS:
        for steps in (8, 17):
            gd.seed(0)
            whole[name] = Study(name)
            whole[name].train(steps)
            if steps == 8:
                whole[name].save(tmp_path / name)
    subprocess.run([sys.executable, __file__], cwd=tmp_path, check=True, timeout=300)
    for name, study in whole.items():
        expected = [study.net.state_dict(), study.optimizer.state_dict()]
        found = gd.load(tmp_path / name)[:2]
        np.testing.assert_equal(*[gd.tree.map(np.asarray, tree) for tree in (found, expected)])


def test_a_bad_random_state_is_refused():
    before = gd.random.get_state()
    with pytest.raises(ValueError, match="get_state"):
        gd.random.set_state({"bit_generator": "PCG64"})
    assert gd.random.get_state() == before


if __name__ == "__main__":
    for name in OPTIMIZERS:
        study = Study(name)
        study.load(name)
        study.train(9)
        study.save(name)
