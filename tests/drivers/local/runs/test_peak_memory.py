"""A run's peak memory is that of its processes together, with shared pages counted once."""


def peak_of(job):
    assert job.exit_code() == 0
    return job["runs"][0]["peak_memory_mib"]


def test_brief_peak_of_one_process_is_exact(machine):
    job = machine.serve().submit_python("len(b'x' * (200 << 20))")

    assert 200 < peak_of(job) < 240


def test_processes_add_up_and_shared_pages_count_once(machine):
    code = """
shared = b'x' * (100 << 20)
for _ in range(3):
    if not os.fork():
        own = b'y' * (50 << 20)
        time.sleep(1000)
time.sleep(8)
"""
    job = machine.serve().submit_python(code)

    assert 250 < peak_of(job) < 300
