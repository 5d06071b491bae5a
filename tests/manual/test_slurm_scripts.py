"""The page on Slurm scripts works as it is written."""

from tests.manual.pages import block


def test_the_example_leaves_slurms_output_files(reader):
    reader.machine.serve()
    reader.file("job.sbatch").write_text(block("researcher/slurm-scripts", language="bash"))
    reader.file("train.py").write_text("import sys; print(*sys.argv[1:])")

    reader.types(block("researcher/slurm-scripts", "--after"))

    assert {path.name: path.read_text() for path in reader.machine.work.glob("*.out")} == {
        **{f"tune-1_{seed}.out": f"--seed {seed}\n" for seed in range(1, 5)},
        "tune-2_5.out": "--seed 5 --lr 0.1\n",
    }


def test_errors_go_to_their_own_file_and_output_to_slurms_default(machine):
    (machine.work / "job").write_text("#!/bin/sh\n#SBATCH -e %x.%j.err\necho out; echo err >&2\n")

    machine.serve().giveway("run", "--sbatch", "job")

    assert (machine.work / "slurm-1.out").read_text() == "out\n"
    assert (machine.work / "job.1.err").read_text() == "err\n"
