"""The processes that `prepare` forks."""

import gc
import os

from manyheads.data.workers import Workers


def test_a_worker_runs_no_destructor_of_its_parents_garbage():
    destroyed_in = []

    class Cycle:
        def __del__(self):
            destroyed_in.append(os.getpid())

    def collect(_):
        gc.collect()
        return destroyed_in, gc.isenabled()

    gc.disable()
    try:
        garbage = Cycle()
        garbage.itself = garbage
        del garbage
        with Workers(1, collect) as pool:
            assert list(pool.map([0])) == [([], True)]
    finally:
        gc.enable()
    gc.collect()
    assert destroyed_in == [os.getpid()]
