from giveway._protocol.frames import STDERR, STDOUT
from giveway._protocol.output_log import OutputReader, OutputWriter
from giveway._protocol.run_files import RunFiles


def test_a_reader_that_keeps_up_misses_nothing(tmp_path):
    files = RunFiles(str(tmp_path))
    gaps = []
    writer = OutputWriter(files, 200, lambda _: None)
    reader = OutputReader(files, gaps.append)
    written = [((STDOUT, STDERR)[n % 2], b"line %d" % n) for n in range(300)]
    read = []

    for number, piece in enumerate(written):
        writer.write(*piece)
        if number % 5 == 4:
            read += reader.read()

    assert (read, gaps) == (written, [])
