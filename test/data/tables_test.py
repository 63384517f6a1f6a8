"""CSV files through the command. A model that only passes its input on shows what was read."""

import csv

import numpy as np
import pytest
from safetensors import safe_open

CLEAN = "a,b,kind\n1.5,-2,cat\n0.25,3e2,dog\n7,0.125,cat\n"
MODEL = """[Model]
loss = cross
batch_size = 8
[Optimizer]
learning_rate = 0.1
[train_set]
type = csv
path = t.csv
[in]
type = input
input_shape = 2
[out]
type = fully_connected
unit = 2
activation = softmax
"""


def train(trestle, text, *settings, status=0):
    (trestle.folder / "m.ini").write_text(MODEL)
    (trestle.folder / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    (trestle.folder / "m.safetensors").unlink(missing_ok=True)
    arguments = [f"--set={setting}" for setting in settings]
    return trestle.run("train", "m.ini", "--save=m.safetensors", *arguments, status=status)


def weights(trestle):
    with safe_open(trestle.folder / "m.safetensors", "np") as file:
        return file.get_tensor("out:weight").tolist()


def passed_on(trestle, width, *arguments):
    (trestle.folder / "id.ini").write_text(f"[in]\ntype = input\ninput_shape = {width}\n")
    return [line["values"] for line in trestle.json("predict", "id.ini", *arguments)]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), ["train_set.features=a,b"]),
        (CLEAN.replace("\n", "\r"), []),
        (CLEAN.strip(), []),
        (CLEAN.replace(",", "\t"), []),
        (CLEAN.replace(",", ";").replace(".", ","), []),
        (CLEAN.replace(",", ";").replace(".", ",").split("\n", 1)[1], []),
        ("sep=;\n" + CLEAN.replace(",", ";"), []),
        (CLEAN.replace(",", " , "), []),
        (CLEAN.replace("\n", ",\n"), []),
        ("\n" + CLEAN.replace("\n", "\n\n,,\n"), []),
        (CLEAN.split("\n", 1)[1], []),
        ('"a","b","kind"\n"1,5","-2","cat"\n"0,25",3e2,"dog"\n7,"0,125",cat\n', []),
        (",a,b,kind\n0,1.5,-2,cat\n1,0.25,3e2,dog\n2,7,0.125,cat\n", []),
        ("Label,a,b\n0,1.5,-2\n1.0,0.25,3e2\n0.0,7,0.125\n", []),
        ("0,1,kind\n1.5,-2,-1\n0.25,3e2,1\n7,0.125,-1\n", []),
        ("cat,-2,1.5\ndog,3e2,0.25\ncat,0.125,7\n", ["train_set.labels=1", "train_set.features=-1,2"]),
        (
            'Kind,note,a,b\ncat,"x, ""y""\nz",1.5,-2\ndog,,0.25,3e2\ncat,5" nail,7,0.125\n',
            ["train_set.labels=Kind", "train_set.ignore=note"],
        ),
        ("id,a,b,kind\nx,1.5,-2,cat\ny,0.25,3e2,dog\nz,7,0.125,cat\n", ["train_set.features=a..b"]),
        ("a,b,cat,dog\n1.5,-2,1,0\n0.25,3e2,0,1\n7,0.125,TRUE,false\n", ["train_set.labels=3..4"]),
        (CLEAN.replace("cat", "zebra"), ["train_set.classes=zebra,dog"]),
        (CLEAN.replace("cat", "010").replace("dog", "007"), ["train_set.classes=010,007"]),
        (CLEAN, ["train_set.cache_mib=0", "train_set.workers=3"]),
        (CLEAN.replace("a,b,kind", "A,B,KIND"), ["train_set.labels=Kind", "train_set.features=a,b"]),
        (CLEAN.replace("a,b", "x,X"), ["train_set.features=x,X"]),
        (CLEAN.replace("kind", "espe\u0300ce"), ["train_set.labels=esp\u00e8ce"]),
        (CLEAN.replace("kind", "esp\u00e8ce"), ["train_set.labels=espe\u0300ce"]),
        (CLEAN.replace("cat", "c\u00e2t", 1).replace("cat", "ca\u0302t"), []),
    ],
)
def test_a_table_as_people_save_it_trains_as_the_clean_one(trestle, text, settings):
    train(trestle, CLEAN)
    expected = weights(trestle)
    train(trestle, text, *settings)
    assert weights(trestle) == expected


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        (CLEAN.replace("3e2", ""), [], "t.csv:3: column 2 ('b') has no value"),
        (CLEAN.replace("3e2", "NaN").replace("\n", "\r\n"), [], "t.csv:3: column 2 ('b') has no value"),
        (CLEAN.replace(",dog", ""), [], "t.csv:3: column 3 ('kind') has no value"),
        (CLEAN.replace("3e2", "3x"), [], "t.csv:3: column 2 ('b') holds '3x'"),
        (CLEAN.replace("3e2", "1e60"), [], "32-bit"),
        (CLEAN.replace("dog", "dog,1"), [], "t.csv:3: column 4 is past"),
        (CLEAN.replace("dog", '"dog'), [], "t.csv:3: a quote"),
        (CLEAN.replace("dog", '"d\nog"') + "1,2,Cat\n", [], "t.csv:6: column 3 ('kind') holds 'Cat'"),
        (CLEAN.replace("3e2", '"1,234"'), [], "t.csv:3: column 2 ('b') holds '1,234'"),
        ('a,b,kind\n"1,234",2,cat\n3,4,dog\n', [], "thousands"),
        (CLEAN.encode("utf-16"), [], "UTF-16"),
        (
            CLEAN.replace("cat", "kätzchen").encode("cp1252"),
            [],
            "[train_set] the name of a class or a column",
        ),
        ("Pets of 2024,,\n" + CLEAN, [], "t.csv:1: this row has one cell"),
        ("# Pets\n" + CLEAN, [], "remove any title"),
        (b"PK\x03\x04\x14\x00", [], "workbook"),
        (CLEAN.replace(",", " "), [], "commas"),
        ("", [], "empty"),
        ("a,b,kind\n", [], "no rows"),
        (CLEAN, ["train_set.labels=kinds"], "did you mean 'kind'"),
        (CLEAN, ["train_set.labels=0"], "from 1 to 3"),
        (CLEAN.replace("a,b", "a,a"), ["train_set.labels=a"], "several columns"),
        (CLEAN, ["in.input_shape=3"], "2 columns ('a', 'b') do not fit"),
        (CLEAN, ["train_set.classes=cat,cow"], "'dog' is not one"),
        (CLEAN, ["train_set.mean=1,2,3"], "one for each"),
        (CLEAN, ["train_set.random_flip=true"], "height"),
        (CLEAN, ["train_set.validation_split=0.5", "valid_set.type=random"], "keep one"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(trestle, text, settings, words):
    assert words in train(trestle, text, *settings, status=2).stderr


@pytest.mark.parametrize("seed", range(6))
def test_pythons_writer_is_read_back(trestle, seed):
    random = np.random.default_rng(seed)
    values = (random.standard_normal((40, 3)) * 10.0 ** random.integers(-9, 9, (40, 3))).astype(np.float32)
    with (trestle.folder / "t.csv").open("w", newline="") as file:
        quoting = [csv.QUOTE_ALL, csv.QUOTE_MINIMAL][seed % 2]
        csv.writer(file, delimiter=",;\t"[seed % 3], quoting=quoting).writerows(values.tolist())
    assert passed_on(trestle, 3, "--input=t.csv") == values.tolist()


def test_a_long_table_keeps_its_order_and_its_line_numbers(trestle):
    """It is read in blocks, on two threads."""
    values = np.random.default_rng(0).integers(-(10**6), 10**6, (100_000, 2)) / 8
    rows = [f'{a},"{b}"\r\n' for a, b in values.tolist()]
    (trestle.folder / "id.ini").write_text("[in]\ntype = input\ninput_shape = 2\n")
    (trestle.folder / "t.csv").write_text("".join(rows))
    trestle.run("predict", "id.ini", "--input=t.csv", "--output=y.npy")
    np.testing.assert_array_equal(np.load(trestle.folder / "y.npy").reshape(-1, 2), values)
    for bad in "1,x\n", '1,"2"3\n':
        (trestle.folder / "t.csv").write_text("".join([*rows[:70_000], bad, '"1"2,3\n', *rows[70_000:]]))
        assert "t.csv:70001" in trestle.run("predict", "id.ini", "--input=t.csv", status=2).stderr


def test_a_checkpoint_alone_predicts_by_name(trestle, engine):
    random = np.random.default_rng(0)
    x = random.standard_normal((200, 2)) * [1000, 0.01] + [50_000, 3]
    rows = "".join(f"{a},{b},{'high' if b > 3 else 'low'}\n" for a, b in x)
    settings = ["train_set.normalize=true", "model.epochs=5", "out.unit=1", "out.activation=sigmoid"]
    train(trestle, "a,b,kind\n" + rows, f"model.engine={engine}", *settings)
    (trestle.folder / "t.csv").unlink()
    (trestle.folder / "new.csv").write_text("b;note;a\n3,02;x;50000\n\n2,98;y;51000\n")
    lines = trestle.json("predict", "m.safetensors", "--input=new.csv", "--engine", engine)
    assert [(line["input"], line["class"]) for line in lines] == [("new.csv:2", "high"), ("new.csv:4", "low")]

    with safe_open(trestle.folder / "m.safetensors", "np") as file:
        assert file.metadata()["trestle_format"] == "2"
        logit = (([51000, 2.98] - x.mean(0)) / x.std(0)) @ file.get_tensor("out:weight").ravel()
        logit += file.get_tensor("out:bias").item()
    assert lines[1]["probability"] == pytest.approx(1 / (1 + np.exp(-logit)), abs=1e-4)

    from_ini = ["m.ini", "--weights=m.safetensors", *(f"--set={setting}" for setting in settings)]
    assert trestle.json("predict", *from_ini, "--input=new.csv", "--engine", engine) == lines
    assert "give it a table" in trestle.run("predict", "m.safetensors", "--input=a.png", status=2).stderr
    np.save(trestle.folder / "x.npy", np.uint8([[200, 3]]))
    assert "holds bytes" in trestle.run("predict", "m.safetensors", "--input=x.npy", status=2).stderr
    (trestle.folder / "new.csv").write_text("a,c\n1,2\n")
    assert "no column 'b'" in trestle.run("predict", "m.safetensors", "--input=new.csv", status=2).stderr
    (trestle.folder / "new.csv").write_text("1,2,3\n")
    assert "or a header" in trestle.run("predict", "m.safetensors", "--input=new.csv", status=2).stderr


def test_other_sets_use_the_training_sets_classes_and_columns(trestle):
    (trestle.folder / "dogs.csv").write_text("kind,b,a\ndog,3e2,0.25\n")
    train(
        trestle,
        CLEAN,
        "model.epochs=30",
        "train_set.normalize=true",
        "test_set.type=csv",
        "test_set.path=dogs.csv",
    )
    [scores] = trestle.json("eval", "m.safetensors", "--confusion")
    assert (scores["classes"], scores["confusion"]) == (["cat", "dog"], [[0, 0], [0, 1]])
    (trestle.folder / "dogs.csv").write_text("kind,b,a\ncow,3e2,0.25\n")
    assert "'cow' is not one of the model's" in trestle.run("eval", "m.safetensors", status=2).stderr


def test_a_bin_file_takes_its_profile_from_the_training_set(trestle):
    train(trestle, CLEAN, "train_set.normalize=true")
    run = ["m.ini", "--set=train_set.normalize=true"]
    trestle.run("train", *run, "--save=m.bin")
    expected = trestle.json("predict", "m.safetensors", "--input=t.csv")
    assert trestle.json("predict", *run, "--weights=m.bin", "--input=t.csv") == expected
    (trestle.folder / "t.csv").rename(trestle.folder / "u.csv")
    assert (
        "must be measured"
        in trestle.run("predict", *run, "--weights=m.bin", "--input=u.csv", status=2).stderr
    )


def test_fine_tuning_takes_new_classes_and_keeps_old_numbers_for_a_subset(trestle):
    def classes_after(text):
        (trestle.folder / "t.csv").write_text(text)
        trestle.run("train", "m.ini", "--weights=m.safetensors", "--save=tuned.safetensors", *testing)
        return trestle.json("eval", "tuned.safetensors", "--confusion")[0]["classes"]

    testing = ["--set=test_set.type=csv", "--set=test_set.path=t.csv"]
    train(trestle, CLEAN)
    assert classes_after(CLEAN.replace("cat", "fox")) == ["dog", "fox"]
    assert classes_after(CLEAN.replace("cat", "dog")) == ["cat", "dog"]
    assert classes_after(CLEAN.replace("cat", "0").replace("dog", "1")) == ["0", "1"]


def test_inputs_take_the_columns_of_their_names(trestle, source):
    (trestle.folder / "r.csv").write_text("rating,user,item\n3,499,299\n4,0,300\n")
    run = ["train", source / "Applications/Recommender/recommender.ini", "--set=train_set.path=r.csv"]
    message = trestle.run(*run, status=2).stderr
    assert "r.csv:3: column 3 ('item') holds 300, but the input of [item]" in message


def test_a_split_augmented_run_resumes_to_the_same_bytes(trestle):
    random = np.random.default_rng(0)
    rows = np.column_stack([random.integers(256, size=(50, 16)), random.integers(2, size=50)])
    settings = ["in.input_shape=1:4:4", "in.flatten=true", "train_set.validation_split=0.2"]
    settings += ["train_set.normalize=true", "train_set.random_crop=1", "train_set.random_flip=true"]
    text = "\n".join(",".join(map(str, row)) for row in rows)
    train(trestle, text, *settings, "model.epochs=4")
    whole = (trestle.folder / "m.safetensors").read_bytes()
    train(trestle, text, *settings, "model.epochs=2")
    epochs = trestle.json("train", "m.safetensors", "--resume", "--set=model.epochs=4")
    assert [(epoch["samples"], epoch["valid_samples"]) for epoch in epochs] == [(40, 10), (40, 10)]
    assert (trestle.folder / "m.safetensors").read_bytes() == whole
    assert trestle.json("eval", "m.safetensors", "--seed=9")[0]["loss"] == epochs[1]["valid_loss"]


def test_an_input_that_is_split_may_hold_ids_of_two_ranges_and_other_features(trestle):
    model = """[model] loss=mse [optimizer] type=sgd [train_set] type=csv path=t.csv normalize=true
        [in] type=input input_shape=3 [parts] type=split axis=3
        [user] type=embedding in_dim=6 out_dim=1 input_layers=parts(0)
        [item] type=embedding in_dim=100 out_dim=1 input_layers=parts(1)
        [sum] type=addition input_layers=user,item,parts(2)"""
    (trestle.folder / "m.ini").write_text("\n".join(model.split()))
    (trestle.folder / "t.csv").write_text("5,99,-0.5,1\n")
    assert "none of it is normalised" in trestle.run("train", "m.ini").stderr
    (trestle.folder / "t.csv").write_text("6,99,-0.5,1\n")
    assert "[user] met an id" in trestle.run("train", "m.ini", status=2).stderr


def test_points_that_may_group_thousands_are_pointed_out(trestle):
    grouped = "a;b;kind\n1.234;2;cat\n987;12.500;dog\n"
    assert "t.csv:2: column 1 ('a') holds '1.234', whose '.'" in train(trestle, grouped).stderr
    assert "thousands" not in train(trestle, grouped + "1.5;2;cat\n").stderr
    assert "thousands" not in train(trestle, grouped.replace(";", ",")).stderr


def test_words_train_as_their_ids_and_travel_in_the_checkpoint(trestle, source):
    def rated(name, rows, *arguments, status=0):
        (trestle.folder / f"{name}.csv").write_text("user,item,rating\n" + rows)
        run = [
            "train",
            source / "Applications/Recommender/recommender.ini",
            "--set=train_set.validation_split=",
        ]
        files = [f"--set=train_set.path={name}.csv", f"--save={name}.safetensors"]
        return trestle.run(*run, *files, *arguments, status=status).stderr

    def predicted(name, rows, status=0):
        (trestle.folder / "new.csv").write_text("item,user\n" + rows)
        result = trestle.run("predict", f"{name}.safetensors", "--input=new.csv", status=status)
        return result.stdout + result.stderr

    words = 'Zoë,"a ""b"", c",1\nNA,7,5\nAl,"a ""b"", c",3\n'
    rated("ids", "0,0,1\n1,1,5\n2,0,3\n")
    rated("words", words, "--set=train_set.cache_mib=0")
    (trestle.folder / "words.csv").unlink()
    assert predicted("words", "7,Al\n7,Zoë\n") == predicted("ids", "1,2\n1,0\n")
    assert "new.csv:2: column 2 ('user') holds 'Bo', which the training" in predicted("words", "7,Bo\n", 2)

    still = ["--weights=words.safetensors", "--set=optimizer.learning_rate=0"]
    rated("tuned", "Bo,x,1\nAl,7,2\n", *still)
    assert predicted("tuned", "7,Al\nx,Bo\n") == predicted("ids", "1,2\n2,3\n")
    assert "few.csv:4: column 1 ('user') holds 'Al'" in rated("few", words, "--set=user.in_dim=2", status=2)
    assert "'l', which is not a number" in rated("slip", "0,0,1\nl,1,5\n", status=2)


def test_predict_writes_no_array_under_a_tables_name(trestle):
    train(trestle, CLEAN)
    result = trestle.run("predict", "m.safetensors", "--input=t.csv", "--output=out.csv", status=2)
    assert "not a table" in result.stderr
    assert not (trestle.folder / "out.csv").exists()


def test_new_tables_may_have_another_letter_case_unless_that_tells_columns_apart(trestle):
    def predicted(header, status=0):
        (trestle.folder / "new.csv").write_text(header + "\n1,2\n")
        result = trestle.run("predict", "m.safetensors", "--input=new.csv", status=status)
        return result.stdout + result.stderr

    train(trestle, CLEAN)
    assert predicted("B,A") == predicted("b,a") != predicted("a,b")
    train(trestle, CLEAN.replace("a,b", "x,X"))
    assert "no column 'x'" in predicted("X,y", status=2)


def test_a_row_of_totals_is_pointed_out(trestle):
    table = "name,a,b,y\nTom,1,2,0\nRex,3,4,1\n"
    assert "totals" not in train(trestle, table, "train_set.ignore=name").stderr
    assert "t.csv:4: the last row" in train(trestle, table + "Total,4,6,1\n", "train_set.ignore=name").stderr


def test_paths_may_have_accents_and_spaces(trestle):
    train(trestle, CLEAN)
    folder = trestle.folder / "Données (copie 2), 数据"
    folder.mkdir()
    (folder / "mes bêtes.CSV").write_text(CLEAN)
    head, body = MODEL.replace("t.csv", "mes bêtes.CSV").split("[out]")
    (folder / "tête finale.ini").write_text("[out]" + body)
    (folder / "modèle 1.INI").write_text(head + "[head]\nbackbone = tête finale.ini\n")
    trestle.run("train", folder / "modèle 1.INI", "--save", folder / "prêt à tout.safetensors")
    ours = trestle.json("predict", folder / "prêt à tout.safetensors", "--input", folder / "mes bêtes.CSV")
    clean = trestle.json("predict", "m.safetensors", "--input=t.csv")
    assert [line["top"] for line in ours] == [line["top"] for line in clean]


def test_a_word_is_not_a_length(trestle):
    model = """[model] input_layers=x,n [x] type=input input_shape=1:2:1 [n] type=input input_shape=1
        [it] type=gru unit=2 input_layers=x,n [loss] type=cross_softmax
        [optimizer] type=sgd [train_set] type=csv path=t.csv"""
    (trestle.folder / "m.ini").write_text("\n".join(model.split()))
    (trestle.folder / "t.csv").write_text("1,2,two,cat\n3,4,one,dog\n")
    assert "'two', which is not a number" in trestle.run("train", "m.ini", status=2).stderr
