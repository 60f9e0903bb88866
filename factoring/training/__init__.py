"""Holding rows out, fitting trees and linear models, and scoring them."""
