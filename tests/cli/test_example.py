from support.oracle import check

import nnkiln


def test_the_example_model_gives_the_same_bytes_in_litert(examples):
    check(nnkiln.load(examples / "digits_int8.tflite"), runs=3)
