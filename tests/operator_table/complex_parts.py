from operator_table import case, complexes, reals

NOTES = {"angle": "Its derivatives at zero are zero."}

CASES = [
    *[
        case(f"xp.{name}(x)", domain)
        for name in ("real", "imag", "conj")
        for domain in (complexes((2, 3)), complexes((0, 2)), reals((3,)))
    ],
    case("xp.angle(x)", complexes((2, 3))),
    case("xp.angle(x, deg=True) * x", (3,)),
    case("x.real[0] = y[0]; x.imag[1:] *= y[1]; x", complexes((3,)), (2,)),
    case("x.real * x.imag + x.conj()", complexes((3,))),
    case("xp.exp(1j * x) * y", (2, 3), complexes((3,))),
    case("(x @ y.conj()) / (2 + x[0, 0])", complexes((2, 3)), complexes((3, 2))),
]
