from operator_table import case

_KEYS = ["1", "-1, 2", ":, 1:", "..., None, ::-2", "None", "1:, 2:0:-1", "()", "0, 5:"]

CASES = [case(f"x[{key}]") for key in _KEYS]
