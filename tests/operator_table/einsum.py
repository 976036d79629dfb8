from operator_table import case, complexes, integers

_PRODUCTS = [
    ("ij,jk->ik", (2, 3), (3, 2)),
    ("ni,nij->nj", (3, 2), (3, 2, 2)),
    ("fp,np->fn", (2, 3), (4, 3)),
    ("ba,aB", (2, 3), (3, 1)),
    ("...ij,...j->...i", (2, 1, 2, 2), (3, 2)),
    ("i...,i", (2, 3), (2,)),
    ("ij,ij->j", (1, 3), (2, 3)),
    ("ij,k->i", (2, 3), (2,)),
    ("ii", (3, 3)),
    ("iji->ji", (2, 3, 2)),
    ("iii->", (2, 2, 2)),
    (",i->i", (), (2,)),
    ("ij,kl,jk", (2, 3), (2, 1), (3, 2)),
    ("ij,jk", (2, 0), (0, 3)),
]

CASES = [
    *[case(f"xp.einsum({s!r}, {', '.join('xyz'[: len(a)])})", *a) for s, *a in _PRODUCTS],
    case("xp.einsum(x, [..., 1], y, [0, 1], [0, ...])", (2, 3), (2, 3)),
    case("xp.einsum('i,i', x, y)", complexes((3,)), (3,)),
    case("xp.einsum('ij->i', x)", integers(-3, 3, (2, 3), "int32")),
]
