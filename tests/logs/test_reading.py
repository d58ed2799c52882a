import pandas
import pytest
import torch

from opsreg import LogError
from opsreg.logs import id_of, read_log

EXPECTED = [(22, 1377, 878887116), (196, 242, 881250949)]
FORMS = {
    "u.data": "196\t242\t3\t881250949\n22\t1377\t1\t878887116\n",
    "ratings.dat": "196::242::3::881250949\n22::1377::1::878887116",
    "ratings.csv": "userId,movieId,rating,timestamp\n196,242,3.5,881250949\n22,1377,1,878887116\n",
    "RecBole": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
    "196\t242\t3\t881250949\n22\t1377\t1\t878887116\n",
    "spreadsheet": "\ufeffMy ratings;;;\r\n\r\nTime;Movie;Rating;User\r\n"
    "881.250.949;242;3,5;196\r\n;;;\r\n878.887.116;1.377;1;22\r\n",
    "quoted": '"196","242","3","881250949"\n"22","1,377","1","878887116"\n',
    "with an index": ",user,item,rating,ts\n0,196.0,242,3,881250949000\n1,22.0,1377,1,878887116000\n",
    "NumPy": "# user ids come after the item\n# item user rating time\n2.4200e+02 1.9600e+02 3.0e+00 8.812509490e+08\n"
    "# A remark.\n1.3770e+03 2.2000e+01 1.0e+00 8.788871160e+08\n",
    "ISO dates": "196,242,3,1997-12-04 15:55:49\n22,1377,1,1997-11-07T08:18:36+01:00\n",
}
FORMS["joined"] = FORMS["ratings.csv"].replace("\n22", "\nuserId,movieId,rating,timestamp\n22")
FORMS["aligned"] = "  196   242  3  881250949\n   22  1377  1  878887116  \n"
FORMS["words"] = (
    'user;item;rating;date\n196;242;3;"Dec 4, 1997 3:55:49 PM"\n22;1377;1;07-Nov-97 07:18:36\n'
)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return read_log(tmp_path / "file", **options)

    return read


def rows(log):
    return [*map(tuple, torch.stack([log.users, log.items, log.times], 1).tolist())]


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_events(read, text):
    assert rows(read(text)) == EXPECTED
    assert read(text, numbers=["rating"]).numbers["rating"].floor().tolist() == [1, 3]


def test_a_spreadsheets_unicode_text_is_read(read):
    assert rows(read(FORMS["u.data"], "utf-16")) == EXPECTED


def test_named_columns_of_text_come_alike_from_csv_and_parquet(read, tmp_path):
    table = pandas.DataFrame({
        "Who": [2**63 - 1, 2**63 - 1, 2**63 - 2], "sku": ["café, \"x\"", "007", "a b"],
        "at": pandas.to_datetime([1500, 1200, 0], unit="ms", utc=True) + pandas.Timedelta(days=9000),
        "event type": ["buy", "click", None], "price": [1.5, None, 1e-7], "liked": [True, False, True],
    })  # fmt: skip
    names = {
        "user": "who",
        "item": "sku",
        "time": "at",
        "ids": ["event type"],
        "numbers": ["price", "liked"],
    }
    table.to_parquet(tmp_path / "log")
    for log in read(table.to_csv(), **names), read_log(tmp_path / "log", **names):
        start, user = 9000 * 86400, 2**63 - 1
        assert rows(log) == [
            (user - 1, id_of("a b"), start),
            (user, 7, start + 1),
            (user, id_of('café, "x"'), start + 1),
        ]
        assert log.ids["event type"].tolist() == [*map(id_of, ["", "click", "buy"])]
        assert log.numbers["price"].nan_to_num(-1).tolist() == [1e-7, -1, 1.5]
        assert (log.numbers["liked"].tolist(), log.offsets.tolist()) == ([1, 0, 1], [0, 1, 3])


def test_the_id_of_a_text_never_changes():
    assert [*map(id_of, ["4", "4.0", "-3", str(2**64 - 1)])] == [4, 4, -3, -1]
    assert id_of("3.5") == id_of("3,50") != id_of("35")
    assert id_of("click") == 3201885008413916684


def test_without_times_the_rows_keep_their_order(read):
    log = read("user,item\n2,9\n1,5\n2,3\n", timed=False)
    assert (log.items.tolist(), log.times) == ([5, 9, 3], None)


def test_two_spellings_of_an_action_are_one_or_are_named(read):
    text = "user,item,time,event\n1,1,1,café\n1,1,1,{}\n"
    assert (
        read(text.format("cafe\u0301"), ids=["event"]).ids["event"].tolist() == [id_of("café")] * 2
    )
    with pytest.raises(LogError, match="line 3: the event is 'Café', but an earlier row spells it"):
        read(text.format("Café"), ids=["event"])


def test_an_id_that_is_a_tag_is_no_remark(read):
    log = read("item,user,time\n#cats,1,5\n#a remark\n# so, is, this\no'neil',1,6\n")
    assert log.items.tolist() == [id_of("#cats"), id_of("o'neil'")]


def test_text_among_numbers_must_be_declared(read):
    text = "user,item,time\n1,0439023483,5\n1,B00X,6\n"
    assert read(text, text_ids=True).items.tolist() == [439023483, id_of("B00X")]
    with pytest.raises(LogError, match="line 3: the item is 'B00X', but must be a plain whole"):
        read(text)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("1,234 5.5", [1234, 5.5]), ("1,234 5,5", [1.234, 5.5]), ("1.234 5,5", [1234, 5.5]),
     ("1.234 5E-01", [1.234, 0.5]), ("1.234,5 -2", [1234.5, -2]), ("1,234,567 0", [1234567, 0]),
     ("1,234 5", "may part decimals or thousands"), ("1,5 2.5", "must be a number"), ("$5 1", "must be a number")],
)  # fmt: skip
def test_a_column_shows_what_its_commas_are(read, cells, expected):
    text = "user;item;time;x\n" + "".join(f"1;1;1;{cell}\n" for cell in cells.split())
    if isinstance(expected, str):
        with pytest.raises(LogError, match=f"line 2: the x is .*{expected}"):
            read(text, numbers=["x"])
    else:
        assert read(text, numbers=["x"]).numbers["x"].tolist() == expected


def test_the_order_of_day_and_month_comes_from_the_file_or_the_option(read):
    unclear = "196,242,3,04/12/1997 15:55:49\n"
    assert read(unclear, date_order="dmy").times[-1] == 881250949
    assert read(unclear + "1,1,1,25/12/1997 00:00:00").times[-1] == 881250949
    assert read(unclear + "1,1,1,12/25/97").times[-1] == 860860549


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no events"),
        ("user,item,rating,time\n", "holds no events"),
        (
            "\n1,2,3,04/12/1997\n",
            "line 2: the time is '04/12/1997', but may have the day or the month",
        ),
        ("1,2,3,25/12/1997\n1,2,3,12/25/1997\n", "line 2: .* but the dates have the order dmy"),
        ("1,2,3,100\n1,2,3\n", "line 2: the time is ''"),
        ("1,2,3,100\n\n1,2,3,4,5\n", "line 3 has 5 columns, but the table has 4"),
        ("1,2,881250949\n", "line 1 has 3 columns, but without a header there must be 4"),
        ("1,2,881250949,3\n", "line 1: the rating is '881250949'"),
        ("1,2,3,8.81E+08\n", "line 1: the time is '8.81E\\+08', but has lost digits"),
        ("1,2,3,100\n#N/A,2,3,100\n", "line 2: the user is '#N/A'"),
        ("1.23E+06,2,3,100\n", "line 1: the user is '1.23E"),
        ("1,2,3,soon\n", "line 1: the time is 'soon'"),
        ("1,2,3,12:30\n", "line 1: the time is '12:30'"),
        ("1,2,3,March 1997\n", "line 1: the time is 'March 1997'"),
        (
            "user,item,rating,time\n1,2,3,35768\n1,3,4,35889\n",
            "line 2: .*'35768', but may count days",
        ),
        ("user,item,rating\n1,2,3\n", "line 1 has 0 columns for the time"),
        ("user,customer,item,time\n1,2,3,4\n", "line 1 has 2 columns for the user"),
        (
            "who,what,when\na,b,c\n",
            "no header names user, item, time, and it begins 'who,what,when'",
        ),
        ("user,item,time\na,café,1\n", "line 2: the item is 'caf.', but is not UTF-8"),
        ("a,b,c,d,e\n1,2,3,4,5\n", "no header names user, item, time, and it begins 'a,b"),
        ("PK\3\4\0\0", "it is not text"),
        ("PAR1 cut short", "it cannot be read"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(read, text, message):
    with pytest.raises(LogError, match=message):
        read(text, "cp1252")
