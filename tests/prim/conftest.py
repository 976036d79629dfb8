from static_programs import program, switch, without_prim  # noqa: F401
