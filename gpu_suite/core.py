"""The tests that say the most about a GPU, which have a stage of their own."""

# Their kinds, in order: a file, and a part of the test's name.
CORE = [
    ("conformance/test_gradient_equivalence.py", ""),
    ("conformance/test_partial_sum.py", ""),
    ("conformance/device/test_streams.py", ""),
    ("conformance/device/test_host_waits.py", "host_wait"),
    ("conformance/device/test_host_waits.py", "captured"),
    ("conformance/device/test_offload_traffic.py", "no_bit_depends"),
    ("conformance/test_compile.py", "inductor"),
    ("conformance/test_data_parallel.py", "inductor"),
]
