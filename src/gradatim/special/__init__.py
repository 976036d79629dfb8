"""Special functions of real arguments, with SciPy's names and signatures."""

from gradatim.special.classical import (
    digamma,
    erf,
    erfc,
    erfinv,
    gammaln,
    i0,
    i1,
    iv,
    j0,
    j1,
    jv,
    ndtr,
    polygamma,
)
from gradatim.special.information import entr, expit, log_expit, logit, rel_entr, xlog1py, xlogy
from gradatim.special.log_sums import log_softmax, logsumexp, softmax

__all__ = [
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfinv",
    "expit",
    "gammaln",
    "i0",
    "i1",
    "iv",
    "j0",
    "j1",
    "jv",
    "log_expit",
    "log_softmax",
    "logit",
    "logsumexp",
    "ndtr",
    "polygamma",
    "rel_entr",
    "softmax",
    "xlog1py",
    "xlogy",
]
