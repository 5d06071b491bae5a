"""These tests read CSV as people and spreadsheets save it."""

import bz2
import gzip
import itertools
import lzma
import os
import re
import tracemalloc

import pytest

from giveway._protocol.errors import UserError
from giveway._protocol.units import parse_duration
from giveway._sources.files import text_file
from giveway._sources.files.notation import DateOrder
from giveway._sources.history.fleets import read_fleet
from giveway.whatif._inputs import read_history
from tests.support import giveway

CLEAN = "job,team,submit,duration,gpus\na,x,0,5400,0.5\nb,é,86400,93784,2\n"
JOBS = [("a", "x", 0, 5400, 0.5), ("b", "é", 86400, 93784, 2)]

# As psql, MySQL, Markdown, and SQLite in its modes box and column draw a table.
ROWS = [
    "job | team | submit | duration | gpus",
    "a | x | 0 | 5400 | 0.5",
    "b | é | 86400 | 93784 | 2",
]
DRAWN = [
    " {}\n-----+------+---\n {}\n {}\n(2 rows)\n".format(*ROWS),
    "+--+--+\n| {} |\n+--+--+\n| {} |\n| {} |\n+--+--+\n".format(*ROWS),
    "{}\n:--|---|--:|--:|--:\n{}\n{}\n".format(*ROWS),
    "┌──┬──┐\n| {} |\n├──┼──┤\n| {} |\n| {} |\n└──┴──┘\n".format(*ROWS).replace("|", "│"),
    "job  team  submit  run time  gpus\n---  ----  ------  --------  ----\n"
    "a    x     0       5400      0.5\nb    é     86400   93784     2\n",
    "job  team  submit  run time  gpus\n---  ----  ------  --------  ----\n"
    "a    x     0       5400      0.5\nb    e\u0301  86400   93784     2\n\n(2 rows affected)\n",
    ' {} | remark\n---+---\n {} | "quick" test\n {} |\n'.format(*ROWS),
]


def jobs_in(name, **options):
    records = read_history(name, **options).records
    return [(r.id, r.metadata.team, r.submit, r.duration, r.request.gpus) for r in records]


def dated(first, second, separator=","):
    return (
        CLEAN.replace(",0,", f',"{first}",').replace("86400", f'"{second}"').replace(",", separator)
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        gzip.compress(CLEAN.replace(",", " | ").encode()),
        CLEAN + CLEAN.partition("\n")[0],
        "sep=;\nJobs of May;;\n\nJob ID;Account;Submit Time;Run time (h);# GPUs\n"
        "a;x;0;1,5;0,5\n;;;;\nb;é;86.400;26:03:04;2,0\n",
        'ID,Project,Arrival,Elapsed,num_gpus\na,x,0,"5,400",0.5\nb,é,"86,400","93,784.0",2\n',
        "name,namespace,submit_ms,durationInSeconds,gpu\na,x,0,90m,.5\nb,é,8.64E7,1-02:03:04,2\n",
        'job,team,submit,duration,gpus\na,x,0,1:30:00,0.5\nb,é,1d,"1 day, 2:03:04",2\n',
        "job,team,submit,start,end,gpus\na,x,0,10,5410,0.5\nb,é,86 400,86400,180184,2\n",
        dated("2030-01-12 09:00:00", "2030-01-13T10:00:00+01:00"),
        dated("12.01.2030 09:00", "13.01.2030 09:00"),
        dated("12/01/30 21:00", "13/01/30 21:00"),
        dated("1/12/2030 12:00:00 AM", "1/13/2030"),
        dated("12-Jan-2030 9:00 PM", "Jan 13, 2030 21:00"),
        dated("2030/01/12 09:00:00 UTC", "2030/01/13 04:00:00 -0500"),
        dated("203001120900", "20300113090000"),
        dated("Sat Jan 12 09:30:15 2030", "Sun, 13 Jan 2030 12:30:15 GMT+3"),
        dated("1/12/2030 13:00 PM", "1/13/2030 1:00 PM"),
        CLEAN.replace("\nb", "\n\ufeff" + CLEAN.partition("\n")[0] + "\nb"),
        CLEAN + "Average,,,49592,1.25",
        *DRAWN,
        "job,team,Submit Date,Submit Time,Duration (hh:mm:ss),gpus\n"
        "a,x,12/01/2030,9:00,01:30:00,0.5\nb,é,13/01/2030,09:00:00,26:03:04,2\nSumme,,,,,2.5",
    ],
    ids=itertools.count(),
)
def test_every_form_gives_the_jobs_of_the_clean_file(file, content):
    assert jobs_in(file(content)) == JOBS


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (dated("03/04/2030", "04/04/2030"), "line 2, column 'submit': .* Give --dates dmy"),
        (dated("13/04/2030", "04/13/2030"), "have it both ways"),
        (dated("2030-02-30", "2030-03-01"), "not a real date"),
        (dated("2030-01-01", "5"), "line 3.*some times are dates and some are seconds"),
        (dated("45352.5", "45353.25"), "dates that were written as days"),
        (dated("20300101", "20300102"), "dates that were written as days"),
        ("submit,duration,gpus\n2030-01-01,0.0625,1", "do not look like seconds"),
        ("submit,start,end,duration,gpus\n0,0,7200,2,1", "do not look like seconds"),
        ("submit,start,duration,gpus\n9000,5,2,1", "starts before it is submitted"),
        ("submit\tduration\tgpus\n0\t3.600\t1", "for thousands or for decimals"),
        (CLEAN + "c;x;2030-01-01 10:00;5;1", "line 4: the row has another separator"),
        ("submit;duration;gpus\n0;3.600;1", "for thousands or for decimals"),
        ('submit,duration,gpus\n0,"3,600",1', "for thousands or for decimals"),
        ("submit,duration,gpus\n0,1:30,1", "hours or minutes"),
        ("submit,duration,gpus,memory\n0,1,1,16", "the unit is not stated"),
        ("submit,end,gpus\n0,1,1", "does not say how long a job ran"),
        ("submit,start,end,gpus\n0,5,1,1", "ends before it starts"),
        (b"PK\x03\x04\x14\x00", "a workbook"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        ("", "it is empty"),
        ("submit duration gpus\n------ -------- ----\n0 5400000000 1", "line 3.*does not line up"),
        (DRAWN[0].replace("2 rows", "250 rows"), "has 250 rows, but it has 2"),
        (CLEAN + "Average,,30,3600,6", "line 4: this looks like a row of totals"),
        (dated("25-03-13", "25-03-14"), "year first or last. Give --dates ymd"),
        (dated("25.03.13", "25.03.14"), "year first or last"),
        (dated("2030-03-04 09-20", "2030-03-05"), "line 2.*not a real date"),
        (dated("2030-03-04 09.20", "2030-03-05"), "line 2.*not a real date"),
        (dated("13/04/2030 09-20", "14/04/2030"), "line 2.*not a real date"),
        ("submit,duration,nodes,gpus_per_node\n0,1,2,8", "GPUs of the whole job"),
        ('{"submit": 0, "duration": 1, "gpus": 8}', "save other jobs as CSV"),
        (dated("09:00 03/04/2030", "09:00 04/04/2030"), "line 2.*Give --dates"),
        (dated("Jan 12 09:00", "Jan 13 09:00"), "line 2.*not a real date"),
        (dated("Jan 2030", "Feb 2030"), "line 2.*not a real date"),
        (dated("2030-01-12 09:00 CET", "2030-01-13"), r"line 2.*any zone as in \+01:00"),
        ('submit,duration,gpus,memory\n0,1,1,"1,024 MB"', "for thousands or for decimals"),
        ("submit,duration,gpus\n0,3300000000,1", "line 2, column 'duration'.*100 years"),
        ("submit,duration (days),gpus\n0,40000,1", "100 years"),
        ("submit,wait,duration,gpus\n0,3300000000,1,1", "column 'wait'.*100 years"),
        ("submit,start,end,gpus\n2030-01-01,2030-01-01,9999-12-31,1", "column 'end'.*100 years"),
        ("x," * 10_000 + CLEAN, "header is longer than 20,000"),
        ("submit duration gpus\n0 1 1", "with commas, semicolons, tabs or"),
    ],
    ids=itertools.count(),
)
def test_what_could_be_read_in_two_ways_is_refused_with_the_cause(file, content, said):
    with pytest.raises(UserError, match=said):
        read_history(file(content))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_the_content_decides_how_a_file_is_unpacked_and_not_its_name(file, compress):
    assert jobs_in(file(compress(CLEAN.encode()), "jobs.csv.gz")) == JOBS
    if compress is not bytes:
        with pytest.raises(UserError, match="damaged or cut short"):
            read_history(file(compress(CLEAN.encode())[:30] + b"?" * 30))


def test_exports_in_two_encodings_may_be_joined(file):
    content = "submit,duration,gpus,team\n0,1,1,Müller\n".encode() + "1,1,1,Müller".encode("cp1252")

    assert [team for _, team, *_ in jobs_in(file(content))] == ["Müller", "Müller"]


def test_the_order_of_dates_can_be_stated(file):
    assert jobs_in(file(dated("03/04/2030", "04/04/2030")), dates=DateOrder.DAY_FIRST) == JOBS
    assert jobs_in(file(dated("04/03/2030", "04/04/2030")), dates=DateOrder.MONTH_FIRST) == JOBS
    assert jobs_in(file(dated("25-03-13", "25-03-14")), dates=DateOrder.YEAR_FIRST) == JOBS


def test_an_end_of_zero_is_no_end(file):
    text = "submit,start,end,gpus\n1900000000,1900000000,1900000060,1\n1900000000,1900000010,0,1"

    assert [job.duration for job in read_history(file(text)).records] == [60, 50]


def test_a_date_is_not_turned_round_to_fit_the_stated_order(file):
    with pytest.raises(UserError, match=r"line 3.*'13/04/2030' is not a real date"):
        read_history(file(dated("12/04/2030", "13/04/2030")), dates=DateOrder.MONTH_FIRST)


@pytest.mark.parametrize("text", DRAWN, ids=itertools.count())
def test_the_lines_of_a_drawn_table_are_not_counted_as_rows(file, text):
    assert read_history(file(text)).skipped.all() == []


def test_a_cell_may_be_nearly_as_long_as_a_line(file):
    assert len(jobs_in(file(f"submit,duration,gpus,script\n0,60,1,{'x' * 1_000_000}\n"))) == 1


def test_a_job_with_no_start_is_left_out_unless_most_have_none(file):
    text = "submit,start,duration,gpus\n0,5,60,1\n1,,60,64\n"

    few = read_history(file(text))
    most = read_history(file(text + "2,,60,1\n"))

    assert (few.has_starts, few.gpu_seconds) == (True, 60)
    assert str(few.skipped) == "it never started, so its length is unknown (1, first at line 3)"
    assert "left out 1 job with a duration but no start" in few.notes[0]
    assert (most.has_starts, len(most.records)) == (False, 3)


@pytest.mark.parametrize(
    ("text", "guessed", "is_doubted"),
    [
        ("submit,duration,gpus\n1893456000000,3600000,2", "duration", True),
        ("submit_ms,runtime,gpus\n0,3600000,2", "runtime", True),
        ("submit,duration_ms,gpus\n5000,3600000,2", "submit", True),
        ("submit,wait,duration,gpus\n1893456000000,500,1h,2", "wait", True),
        ("submit,duration,gpus\n2030-01-01,180,2", "duration", False),
        ("submit (h),duration,gpus\n1,2,2", "duration", True),
        ("submit,duration (s),gpus\n1893456000000,3600,2", None, False),
        ("submit,duration,gpus\n1893456000000,1:00:00,2", None, False),
        ("submit,start,end,duration,gpus\n2e12,2e12,2000003600000,3600,2", None, False),
    ],
)
def test_no_unit_is_guessed_in_silence(file, text, guessed, is_doubted):
    history = read_history(file(text))

    assert re.findall("under '(.*)' are read as seconds", str(history.notes)) == (
        [guessed] if guessed else []
    )
    assert [doubt.kind for doubt in history.doubts] == ["unit-unknown"] * is_doubted


def test_a_start_of_zero_is_no_start_and_rows_above_the_header_are_counted(file):
    rows = ["1900000000,5,9,1", "submit,start,end,gpus", "1900000000,0,1900000500,8"]
    rows += ["1900000000,1970-01-01 00:00:00,1900000500,8", "1900000000,1900000001,1900000002,1"]

    history = read_history(file("\n".join(rows)))

    assert (history.gpu_seconds, [each.count for each in history.skipped.all()]) == (1, [2, 1])


def test_what_is_not_used_is_counted_and_explained(file):
    rows = ["0,10,70,1,", "5,,,1,", "6,N/A,9,1,", "7,20,,1,", "Total,,,4,", "Exported in May"]

    history = read_history(file("\n".join(["submit,start,end,gpus,teir", *rows])))

    assert [(each.start, each.duration) for each in history.records] == [(10, 60), (20, 50)]
    assert str(history.skipped) == (
        "it never started, so its length is unknown (2, first at line 3); "
        "it is a row of totals (1, first at line 6); it is a remark (1, first at line 7)"
    )
    assert "these columns are not used: teir" in history.notes[0]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *(("2-12", 216_000), ("0 days 00:01:02.5", 62.5), ("PT1H30M", 5400), ("P1DT1M", 86_460)),
        *(("1,5h", 5400), ("2 hours 5 min", 7500), ("1-00:30", 88_200)),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_nodes_in_few_words_or_from_a_spreadsheet(file):
    def sizes(name):
        return [(len(node.devices), node.devices[0].model) for node in read_fleet(name).nodes]

    sheet = "Our fleet\nHost;GPU type;GPU count;RAM (GB)\na;H100;8,0;1.024,0\nb;T4;2;64\nTotal;;10;"
    assert sizes(file(gzip.compress(sheet.encode("utf-16")))) == [(8, "H100"), (2, "T4")]
    assert read_fleet(file(sheet)).nodes[0].memory == 1 << 20
    assert sizes("1x8:H100,1x2:T4") == [(8, "H100"), (2, "T4")]
    assert sizes(file("node,gpus,model\ng1,8,H100\nAll,8,")) == [(8, "H100")]
    assert sizes("16x8") == [(8, "")] * 16
    assert len(sizes(file("node,gpus,count\ng[01-03],8,\ndgx,8,4"))) == 7
    for wrong in ("64", "0x8", "4x", "999999x8"):
        with pytest.raises(UserError, match="Write 16x8"):
            read_fleet(wrong)
    with pytest.raises(UserError, match="1 to 1,024 GPUs"):
        read_fleet("1x1025")
    with pytest.raises(UserError, match="not a whole number of nodes"):
        read_fleet(file("node,gpus,count\ng,8,2.5"))


def test_a_history_may_come_through_a_pipe_in_any_locale():
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    done = giveway(
        "simulate", "-", "--nodes=1x8", input=dated("12/01/2030", "13/01/2030"), env=plain
    )

    assert "2 jobs of 2 teams" in done.stdout
    assert "team é" in done.stdout


def test_a_file_past_a_limit_is_refused_before_any_row_is_read(file, tmp_path, monkeypatch):
    header = b"submit,duration,gpus\nnot,a,job\n"
    with (tmp_path / "large").open("wb") as sparse:
        sparse.truncate(text_file.MAX_FILE_BYTES + 1)
    cases = {
        str(tmp_path / "large"): "more than 4 GiB",
        file(gzip.compress(header + b"\n" * 5_000_000), "long"): "more than 5,000,000 lines",
        file("x" * 2_000_000, "wide"): "longer than 1 MiB",
    }
    for name, said in cases.items():
        with pytest.raises(UserError, match=re.escape(said)):
            read_history(name)
    monkeypatch.setattr(text_file, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(UserError, match="it holds more than"):
        read_history(file(gzip.compress(header + b" " * (2 << 20))))


@pytest.mark.slow
def test_each_further_row_takes_little_memory(file):
    def peak(rows):
        lines = (f"{n},t{n % 50},{n},{n % 999},{n % 8}\n" for n in range(rows))
        name = file("job,team,submit,duration,gpus\n" + "".join(lines))
        tracemalloc.start()
        try:
            assert len(read_history(name).records) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 0 < peak(30_000) - peak(10_000) < 20_000 * 500
