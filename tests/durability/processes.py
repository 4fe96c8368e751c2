"""Real processes, forked from a server that has imported the package once."""

import multiprocessing

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["store", "psycopg", "alembic.command", "pytest", "tests.samples"])


def _at_the_signal(barrier, results, number, work, arguments):
    barrier.wait(60)
    try:
        results.put((number, work(number, *arguments), None))
    except BaseException as error:
        results.put((number, None, repr(error)))


def at_once(count, work, *arguments):
    """The results of ``work(number, *arguments)`` in ``count`` processes that start together."""
    barrier, results = context.Barrier(count), context.Queue()
    given = [(barrier, results, number, work, arguments) for number in range(count)]
    processes = [context.Process(target=_at_the_signal, args=one, daemon=True) for one in given]
    for process in processes:
        process.start()
    found = sorted(results.get(timeout=120) for _ in processes)
    for process in processes:
        process.join()
    assert [error for _, _, error in found if error] == []
    return [result for _, result, _ in found]
