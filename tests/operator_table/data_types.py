from operator_table import case

CASES = [
    case("x * xp.finfo(x.dtype).bits / xp.finfo(x.dtype).bits + xp.iinfo(xp.int8).max"),
    case("x * xp.isdtype(x.dtype, 'real floating') + xp.can_cast(x.dtype, xp.int64)"),
    case("xp.astype(x, xp.result_type(x, 1j))", (3,)),
    case("x * xp.astype(xp.from_dlpack(np.arange(3)), x.dtype)"),
]
