"""The cases that every backend is tested on, and the checks that judge their results.

The test suite, the CUDA emulator and `qkernels check` all read them from here. They need only torch.
"""
