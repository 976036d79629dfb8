"""Sparse Jacobians and Hessians, and sparse matrices that have derivatives."""

from gradatim.sparse._derivatives import hessian, jacobian
from gradatim.sparse._matrices import matrix, solve

__all__ = ["hessian", "jacobian", "matrix", "solve"]
