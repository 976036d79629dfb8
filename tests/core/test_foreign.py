import functools
import re

import numpy as np
import pytest

import gradatim as gd
from gradatim.core import foreign

MISTAKES = {
    "gd.cat([x, x])": (AttributeError, "gd.concat"),
    "gd.vmap(gd.sin)": (AttributeError, "gd.func.vmap"),
    "gd.nonsense": (AttributeError, "no attribute 'nonsense'$"),
    "gd.nn.ModuleList()": (AttributeError, "plain list"),
    "gd.random.shuffle(3)": (AttributeError, "gd.random.permutation"),
    "gd.optim.lr_scheduler": (AttributeError, "gd.optim.schedules"),
    "gd.func.remat": (AttributeError, "gd.func.checkpoint"),
    "x.view(-1)": (AttributeError, "x.reshape"),
    "net.layers[0].weight.data": (AttributeError, "'Parameter' object .* x.copy_"),
    "setattr(x, 'data', x)": (AttributeError, "x.copy_"),
    "net.double()": (AttributeError, "Use to.dtype"),
    "gd.optim.LBFGS(net.parameters()).step()": (AttributeError, r"run\(loss_fn"),
    "x.sum(1, keepdim=True)": (TypeError, "called keepdims"),
    "gd.mean(x, 1, keepdim=True)": (TypeError, "called keepdims"),
    "gd.flip(x, dims=(0,))": (TypeError, "called axis"),
    "gd.zeros(3, 2)": (TypeError, "as one tuple"),
    "gd.max(x, x)": (TypeError, "gd.maximum"),
    "x.min(0.0)": (TypeError, "gd.minimum"),
    "gd.grad(gd.sin)": (TypeError, "gd.func.grad"),
    "gd.grad(gd.sin, argnums=0)": (TypeError, "gd.func.grad"),
    "gd.grad(net(x), x[:, 0])": (ValueError, "same part of the gradient"),
    "gd.nn.MLP([2, 3, 1], 'tanh')": (TypeError, "such as gd.tanh"),
    "gd.nn.MLP([2, 3, 1], gd.nn.Tanh)": (TypeError, "such as gd.tanh"),
    "gd.optim.Adam(net)": (TypeError, r"module.parameters\(\)"),
    "gd.optim.SSBroyden(net.parameters)": (TypeError, r"module.parameters\(\)"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_habit_from_elsewhere_raises_with_its_remedy(mistake):
    kind, remedy = MISTAKES[mistake]
    x = gd.to_tensor(np.ones((4, 2)), stop_gradient=False)
    with pytest.raises(kind, match=remedy):
        eval(mistake, {"gd": gd, "x": x, "net": gd.nn.MLP([2, 3, 1])})


@pytest.mark.parametrize(
    ("owner", "table"), [(gd, foreign.FUNCTIONS), (gd.ones(2), foreign.TENSOR_MEMBERS)]
)
def test_the_names_are_absent_and_their_remedies_exist(owner, table):
    for name in " ".join(table).split():
        with pytest.raises(AttributeError, match=r"Use|Write|Read|Record") as error:
            getattr(owner, name)
        for root, path in re.findall(r"\b(gd|x)((?:\.\w+)+)", str(error.value)):
            functools.reduce(getattr, path.split(".")[1:], gd if root == "gd" else gd.ones(2))


def test_a_module_may_use_the_names_itself():
    class Movable:
        def cuda(self, place):
            return place

    class Model(gd.nn.Module, Movable):
        def __init__(self):
            self.children = [gd.nn.Linear(1, 1)]

        def apply(self, x):
            return self.children[0](x)

    model = Model()
    assert model.cuda("there") == "there"
    assert gd.jit(model.apply)(np.zeros((3, 1))).tolist() == [[0]] * 3


def test_an_operator_of_the_user_may_have_the_keywords():
    @gd.operator
    def total(x, dim, keepdim=False):
        return gd.sum(x, dim, keepdims=keepdim)

    assert total(gd.ones((2, 3)), dim=1, keepdim=True).tolist() == [[3], [3]]


@pytest.mark.parametrize("compiled", [lambda f: f, gd.jit])
def test_requires_grad_can_be_set_by_a_method(compiled):
    def slope(points):
        x = points.detach().requires_grad_()
        return gd.grad(x**3, x)[0]

    assert compiled(slope)(gd.to_tensor([1.0, 2.0])).tolist() == [3, 12]
    assert gd.ones(1).requires_grad_().requires_grad_(False).stop_gradient
