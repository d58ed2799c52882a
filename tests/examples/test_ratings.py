import pytest

EXPECTED = [(196, 242, 881250949, None), (22, 1377, 878887116, None)]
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


@pytest.fixture
def ratings(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "examples")
    import ratings

    return ratings


@pytest.fixture
def read(ratings, tmp_path):
    def read(text, *options, encoding="utf-8"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return ratings.read_ratings(tmp_path / "file", *options)

    return read


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_ratings(read, text):
    assert read(text) == EXPECTED
    assert [rating.stars // 1 for rating in read(text, None, True)] == [3, 1]


def test_stars_may_have_an_exponent(read):
    assert read("1,2,5E-01,100\n", None, True)[0].stars == 0.5


def test_stars_are_needed_only_when_asked_for(ratings, read):
    for text, message in [
        ("user,item,time\n1,2,3\n", "line 1 has 0 columns for the rating"),
        ("1,2,4,100\n1,2,,100\n", "line 2: the rating is ''"),
    ]:
        assert read(text)[0].user == 1
        with pytest.raises(ratings.RatingsError, match=message):
            read(text, None, True)


def test_a_spreadsheets_unicode_text_is_read(read):
    assert read(FORMS["u.data"], encoding="utf-16") == EXPECTED


def test_the_order_of_day_and_month_comes_from_the_file_or_the_option(read):
    unclear = "196,242,3,04/12/1997 15:55:49\n"
    assert read(unclear, "dmy")[0].time == 881250949
    assert read(unclear + "1,1,1,25/12/1997 00:00:00")[0].time == 881250949
    assert read(unclear + "1,1,1,12/25/1997 00:00:00")[0].time == 860860549


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no ratings"),
        ("user,item,rating,time\n", "holds no ratings"),
        ("\n1,2,3,04/12/1997\n", "line 2: '04/12/1997' may have the day or the month first"),
        ("1,2,3,100\n1,2,3\n", "line 2 has 3 columns, but the table has 4"),
        ("1,2,881250949\n", "line 1 has 3 columns, but without a header there must be 4"),
        ("1,2,881250949,3\n", "line 1: the rating is '881250949'"),
        ("1,2,3,8.81E+08\n", "line 1: the time '8.81E\\+08' has lost digits"),
        ("1,2,3,100\n#N/A,2,3,100\n", "line 2: the user is '#N/A'"),
        ("1.23E+06,2,3,100\n", "line 1: the user is '1.23E"),
        ("1,2,3,soon\n", "line 1: the time is 'soon'"),
        ("user,item,rating\n1,2,3\n", "line 1 has 0 columns for the time"),
        ("PK\3\4\0\0", "it is not text"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(ratings, read, text, message):
    with pytest.raises(ratings.RatingsError, match=message):
        read(text)


def test_a_spreadsheets_day_numbers_are_not_taken_for_seconds(ratings, tmp_path):
    (tmp_path / "days.csv").write_text("user,item,rating,time\n1,2,3,35768\n1,3,4,35889\n")
    with pytest.raises(ratings.RatingsError, match="line 2: the time '35768' may count days"):
        ratings.read_ratings(tmp_path / "days.csv")
