"""The rewrites. Each is a function of a `PassContext`; compiler/order.py puts them into passes."""
