from operator_table import case

CASES = [case("xp.var(x, axis=1)"), case("xp.std(x, correction=1)")]
