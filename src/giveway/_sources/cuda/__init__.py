"""This package asks CUDA which devices a process sees, as a job would find them.

CUDA reads its environment once, and a faulty driver can hang it. So `probe` calls the driver's
library in a child process, which `reader` starts with the environment that is in question.
"""
