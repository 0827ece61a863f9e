"""The fused executor. A field is recorded, made into a small program, and run natively on tiles of rows.

recording -> rules -> builder -> program       in Python, once for each new field
job -> tile -> interpreter -> ops, dense       compiled once for each dtype
"""
