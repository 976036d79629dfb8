"""What the user has dropped is freed at once, with no help from the collector."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import gradatim as gd


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("learns", [False, True])
def test_a_dropped_function_lets_go_of_all_that_it_had(compiled, learns):
    def make():
        array, weight = np.ones(3), gd.to_tensor(np.ones(3), stop_gradient=not learns)
        function = compiled(lambda x: gd.sum(x * array * weight * np.sqrt(array)))
        result = function(2.0)
        assert result.item() == 6 and (not learns or gd.grad(result, weight))
        (version,) = next(iter(function._versions.values()))
        held = (array, weight, weight._value, function, version.executable, *version._fixed)
        return list(map(weakref.ref, held))

    assert {id(reference()) for reference in make()} == {id(None)}


def test_data_that_is_replaced_is_freed_before_the_next_call(compiled):
    batch = {"x": np.ones(3), "w": gd.variable(2.0)}
    function = compiled(lambda: gd.sum(batch["x"] * batch["w"]))
    assert function().item() == 6
    references = list(map(weakref.ref, batch.values()))
    batch.update(x=np.zeros(3), w=gd.variable(1.0))
    assert [reference() for reference in references] == [None, None]
    assert function().item() == 0


def test_the_instances_of_a_class_with_a_compiled_method_are_freed():
    class Model(gd.nn.Module):
        def __init__(self, gain):
            self.gain, self.layer = gain, gd.nn.Linear(1, 1)

        @gd.operator
        def scaled(self, x):
            return self.gain * x

        @gd.jit(backend="numpy")
        def forward(self, x):
            return self.scaled(self.layer(x))

    for gain in (1.0, 2.0, 1.0):
        model, x = Model(gain), np.ones((1, 1))
        assert (
            model(x).item() == model.scaled(model.layer(x)).item() == gain * model.layer(x).item()
        )
        references = [weakref.ref(model), weakref.ref(model.layer.weight)]
        del model
        assert [reference() for reference in references] == [None, None]


def test_a_list_of_losses_holds_no_batch(rng):
    net = gd.nn.MLP([2, 4, 1])
    optimizer = gd.optim.Adam(net.parameters())

    @gd.jit
    def step(points):
        x = gd.variable(points)
        loss = gd.mean(gd.grad(net(x), x, create_graph=True)[0][:, 0] ** 2)
        optimizer.minimize(loss)
        return loss

    points = rng.normal(size=(10_000, 2))
    step(points)
    tracemalloc.start()
    losses = [step(points) for _ in range(20)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < points.nbytes
    # As in eager mode, where the step's own pass has freed the graph.
    with pytest.raises(RuntimeError, match="retain_graph"):
        losses[-1].backward()
