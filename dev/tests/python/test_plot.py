"""moe_plot's picture, and its page in a headless Firefox. These need `make`, selenium, firefox and geckodriver."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from support import PROGRAMS, ROOT, TEXT, TRAINER, log_records, run

SMALL = "--device cpu --layers 2 --dim 16 --seq-len 16 --batch 2 --steps 6 --eval-every 3 --eval-tokens 64"
SMALL += " --sample-tokens 0 --no-save"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start_browser():
    firefox, driver = shutil.which("firefox"), shutil.which("geckodriver")
    assert firefox and driver, "put firefox and geckodriver on PATH, as .ci/run does"
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = firefox
    browser = webdriver.Firefox(options, webdriver.FirefoxService(driver))
    browser.set_window_size(1400, 1000)
    return browser


@pytest.fixture(scope="module")
def browser():
    with start_browser() as browser:
        yield browser


def plot(*words, status=0):
    return run([PROGRAMS / "moe_plot", *words], status=status)


class Page:
    """plot.html, opened as a file."""

    def __init__(self, browser):
        self.browser = browser
        browser.get(Path("plot.html").resolve().as_uri())
        assert self.each("#trace-section", "e.hidden || e.querySelector('#text span') !== null") == [True]

    def each(self, selector, expression="e.textContent"):
        script = f"return Array.from(document.querySelectorAll(arguments[0]), e => {expression})"
        return self.browser.execute_script(script, selector)

    def click(self, selector):
        self.browser.find_element(By.CSS_SELECTOR, selector).click()

    def choose(self, select, text):
        Select(self.browser.find_element(By.ID, select)).select_by_visible_text(text)

    def tables(self):
        """Returns the figures and, if any differ, the settings. Each maps a heading to its column."""
        tables = self.each("#table table", "Array.from(e.rows, row => Array.from(row.cells, c => c.textContent))")
        return [{heading: cells for heading, *cells in zip(*rows, strict=True)} for rows in tables]

    def panel(self, title):
        """Returns a plot's curves, and the range of its y axis."""
        plots = self.each(
            "#curves .plot", f"e.previousSibling.textContent == {json.dumps(title)} && [e.data, e.layout]"
        )
        ((curves, layout),) = filter(None, plots)
        return curves, layout["yaxis"]["range"]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_run(folder, offset=0.0, steps=300, shape=(2, 4), sources=("data/prose", "data/code"), **settings):
    """Makes up a run whose true loss is 3 + offset + 20 / step. In each layer, source s favours expert s."""
    Path(folder).mkdir(parents=True)
    noise = np.random.default_rng(0).normal(0, 0.05, steps + 1)
    loads = {source: np.tile(10 + 40 * (np.arange(shape[1]) == s), (shape[0], 1)) for s, source in enumerate(sources)}
    records = []
    for step in range(1, steps + 1):
        where = {"step": step, "tokens": 100 * step, "elapsed_s": step / 2}
        loss = 3 + offset + 20 / step
        norm = 500 if step == steps // 2 + 7 else 1
        records.append(where | {"loss": loss + noise[step], "grad_norm": norm, "mfu": 0.4, "router_entropy": 1.2})
        if step % (steps // 5) == 0:
            evaluation = {"val_loss": loss, "choice_acc": 0.25, "choice_acc_norm": 0.5}
            evaluation["load"] = sum(loads.values()).tolist()
            evaluation["loads"] = {source: load.tolist() for source, load in loads.items()}
            evaluation["val_losses"] = {source: loss + s for s, source in enumerate(sources)}
            if step > steps // 5:
                evaluation["churn"] = [0.1, 0.3] * (shape[0] // 2)
            records.append(where | evaluation)
    write_lines(f"{folder}/log.jsonl", records)
    settings = {"out": str(Path(folder).resolve()), "steps": steps, "dim": 16, "seed": 1} | settings
    Path(folder, "settings.json").write_text(json.dumps(settings))


def traced(pieces, source, layers=2, top_k=2):
    """Makes up a trace's line, in which a token's first expert is its length plus the layer."""
    experts = [[[len(piece) + layer + k for k in range(top_k)] for layer in range(layers)] for piece in pieces[:-1]]
    return {
        "tokens": [len(piece) for piece in pieces],
        "text": "".join(pieces),
        "pieces": pieces,
        "logprob": [None] + [-1.5] * len(experts),
        "experts": experts,
        "gates": [[[0.75] + [0.25] * (top_k - 1)] * layers] * len(experts),
        "source": source,
    }


def test_eight_runs(browser):
    names = [f"lr{number}" for number in range(8)]
    folders = [f"runs/a-long-name-for-a-sweep-{name}-seed1/out" for name in names]
    for number, folder in enumerate(folders):
        write_run(folder, offset=number / 100, lr=number)
    assert plot(*folders).stdout == "plot.png\nplot.html\n"
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    page = Page(browser)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    figures, settings = page.tables()
    assert settings == {"run": names, "lr": list("01234567")}
    assert figures["validation loss"][7] == "3.1367" and figures["on code"][0] == "4.0667"
    assert (figures["tokens"][0], figures["time"][0], figures["MFU"][0]) == ("30.0k", "0:02:30", "40.0%")
    assert figures["specialisation"][0] == "0.500"  # half of each source's tokens would have to move
    assert set(page.each("#curves .plot", "e.querySelectorAll('path.js-line').length")) == {8}
    assert page.panel("Churn: share of tokens whose first expert changed")[0][0]["y"] == [0.2] * 4
    assert page.panel("Validation loss on prose")[0][0]["y"][-1] == 3.0667
    assert set(page.panel("Training loss minus lr0, at equal tokens")[0][3]["y"]) == {0.03}

    # Smoothing takes out the noise and does not lag. The zoom leaves out the fall from 23.
    curves, (low, high) = page.panel("Training loss")
    assert len({curve["line"]["color"] for curve in curves}) == 8
    truth = 3 + 20 / np.arange(1, 301)
    assert abs(curves[0]["y"] - truth)[100:].max() < 0.04
    assert 3 < low < 3.1 and 3.2 < high < 3.4
    page.choose("smooth", "none")
    raw = [record["loss"] for record in log_records(folders[0], "loss")]
    assert page.panel("Training loss")[0][0]["y"] == pytest.approx(raw, rel=1e-4)
    page.click("#zoom")
    assert page.panel("Training loss")[1][1] > 23
    for axis, last in (("tokens", 30000), ("seconds", 150)):
        page.choose("x", axis)
        assert page.panel("Validation loss")[0][0]["x"][-1] == last

    page.click("#legend input")
    assert [curve["name"] for curve in page.panel("MFU, %")[0]] == names[1:]
    webdriver.ActionChains(browser).move_to_element(
        browser.find_elements(By.CSS_SELECTOR, "#legend label")[2]
    ).perform()
    assert page.each("#curves > :first-child .trace", "e.style.opacity == 1") == [name == "lr2" for name in names[1:]]
    assert page.each("#loads .plot", "e.data[0].z[0]") == [[1.5, 1.5, 0.5, 0.5]] * 8
    assert page.each("#source-loads h3") == ["prose", "code"]
    assert page.each("#source-loads .plot", "e.data[0].z[1]") == [[2.5, 0.5, 0.5, 0.5], [0.5, 2.5, 0.5, 0.5]]


def test_traces(browser):
    """The run is moved, as when it is copied from a cluster. Another's trace is not written yet."""
    write_run("there", trace=str(Path("there/trace.jsonl").resolve()))
    write_lines("there/trace.jsonl", [traced(["a", " bb", "c", "a", "."], "prose"), traced(["if", "\n", "."], "code")])
    Path("there").rename("here")
    write_run("going", trace=str(Path("going/trace.jsonl").resolve()))
    unspelt = {key: value for key, value in traced(["a", "bb", "."], "").items() if key not in ("text", "pieces")}
    write_lines("ids.jsonl", [unspelt])
    assert "The trace of going is left out" in plot("here", "going", "--trace", "ids.jsonl").stderr
    page = Page(browser)
    assert page.each("#trace option") == ["ids.jsonl", "here"] and page.each("#text pre") == ["1 2 "]

    page.choose("trace", "here")
    assert page.each("#text > *") == ["prose", "a bbca", "code", "if\u21b5\n"]
    colors = page.each("#text span", "getComputedStyle(e).backgroundColor")
    assert colors[0] == colors[2] != colors[1]
    assert page.each("#commonest tr:nth-child(2) :is(td:not(:last-child), code)") == ["1", "66.7%", "a", "c", "\\n"]
    page.choose("layer", "1")
    hover = '" bb"\nexpert 4, gate 0.75\nexpert 5, gate 0.25\nlog-probability -1.5'
    assert page.each("#text span", "e.title")[1] == hover
    page.click("#text span")
    assert page.each("#text span.faded") == [" bb", "if"]


def test_users_text_stays_text(browser):
    name = '_<b>$\\x$ &amp; %{y} "é" <img src=x>'
    text = "</script><!-- <i>__proto__</i>"
    write_run(name, sources=(name, "code"), prompt=text, trace=str(Path("trace.jsonl").resolve()))
    write_run("plain", prompt=None)
    write_lines("trace.jsonl", [traced([text, "."], text)])
    plot(name, "plain", "--out", "plot.svg")
    assert "  _&lt;b&gt;$\\x$" in Path("plot.svg").read_text()  # in the legend
    page = Page(browser)
    assert page.each("#legend label") == [name, "plain"] and page.tables()[1]["prompt"] == [text, "none"]
    assert page.each("#text > *") == [text, text] and page.each("#source-loads h3") == [name, "code"]
    assert f"Validation loss on {name}" in page.each("#curves h3")
    browser.execute_script("Plotly.Fx.hover(document.querySelector('.plot'), {xval: 300})")
    assert any(label.startswith(f"{name} : 3.0667") for label in page.each(".hoverlayer text"))
    assert page.each("b, i, img") == []


def test_logs_as_users_have_them(browser):
    """These are a run that was killed, a dense one, release 0.1.0's, one that diverged, and one that has just begun."""
    run([TRAINER, *SMALL.split(), "--data", TEXT, "--out", "killed"])
    run([TRAINER, *SMALL.split(), "--data", TEXT, "--out", "dense", "--experts", 0])
    loss = log_records("killed", "val_loss")[0]["val_loss"]
    *lines, last_step, _ = Path("killed/log.jsonl").read_text().splitlines(keepends=True)
    Path("killed/log.jsonl").write_text("".join(lines) + last_step[:30])
    shutil.copy(ROOT / "dev/fixtures/format-1/log.jsonl", "old.jsonl")
    where = [{"step": step, "tokens": step, "elapsed_s": step} for step in (1, 2, 3)]
    write_lines("nan.jsonl", [where[0] | {"loss": 5}, where[1] | {"loss": 900, "mfu": None}, where[2] | {"loss": None}])
    Path("begun.jsonl").touch()
    notes = plot("killed", "dense/log.jsonl", "old.jsonl", "nan.jsonl", "begun.jsonl", "--out", "plot.html").stderr
    assert "begun.jsonl has no step" in notes and "leaves out nan.jsonl" in notes and Path("plot.png").exists()
    page = Page(browser)
    figures, settings = page.tables()
    assert figures["validation loss"][0] == f"{loss:.4f}" and figures["steps"][:2] == ["5 of 6", "6"]
    assert figures["training loss"][3] == "not finite" and page.panel("Training loss")[1][1] < 10
    assert settings["experts"] == ["8", "0", "?", "?"] and not {"out", "dim", "run_ids"} & set(settings)
    assert page.each("#loads h3")[0] == "killed, step 3" and not any("dense" in h for h in page.each("#loads h3"))
    assert page.each("#source-section, #trace-section", "e.hidden") == [True, True]


def test_a_long_run_of_a_large_model_makes_a_small_page(browser):
    write_run("large", steps=100_000, shape=(60, 256), trace=str(Path("trace.jsonl").resolve()))
    line = json.dumps(traced(["x" * (token % 20) for token in range(513)], "prose", layers=60, top_k=8))
    Path("trace.jsonl").write_text(f"{line}\n" * 4)
    plot("large", "--smooth", "none")
    write_run("small")
    plot("small", "--out", "small.html")
    assert Path("plot.html").stat().st_size - Path("small.html").stat().st_size < 2e6
    page = Page(browser)
    (norms,), _ = page.panel("Gradient norm")
    assert len(norms["x"]) < 1000 and norms["x"][norms["y"].index(500)] == 50_007
    assert page.each("#loads .plot", "[e.data[0].z.length, e.data[0].z[0].length]") == [[60, 256]]
    assert page.each("#layer option") == ["0", "8", "17", "25", "34", "42", "51", "59"]


def test_bad_input_gets_a_message():
    write_run("run")
    Path("twice.jsonl").write_text(Path("run/log.jsonl").read_text() * 2)
    write_lines("trace.jsonl", [traced(["a", "b"], "")])
    write_lines("dense.jsonl", [traced(["a", "b"], "", layers=0)])
    for words, message in [
        (["missing"], "missing: No such file"),
        ([TEXT], "line 1 is not a JSON object"),
        (["trace.jsonl"], "line 1 is not a step or an evaluation"),
        (["twice.jsonl"], "line 306 goes back to step 1"),
        (["run", "--trace", "run/log.jsonl"], "line 1 is not a traced sequence"),
        (["run", "--trace", "dense.jsonl"], "its model is dense"),
        (["run", "--trace", "trace.jsonl", "--layers", 2], "the MoE layers 0 to 1"),
        (["run", "--out", "trace.jsonl/plot.png"], "Cannot write trace.jsonl/plot.png"),
    ]:
        printed = plot(*words, status=1).stderr
        assert message in printed and "Traceback" not in printed
    without_packages = run([sys.executable, "-S", PROGRAMS / "moe_plot", "run"], status=1, PYTHONPATH="")
    assert "-m pip install matplotlib plotly" in without_packages.stderr


def test_the_old_path_and_flags():
    """In release 0.1.0 this needed only matplotlib."""
    write_run("run")
    Path("plotly.py").write_text("raise ModuleNotFoundError")
    command = [sys.executable, ROOT / "dev/plot.py", "run/log.jsonl", "--x", "elapsed_s", "--out"]
    assert "old.html is not written" in run([*command, "old.svg"], PYTHONPATH=".").stderr
    assert "pip install" in run([*command, "page.html"], status=1, PYTHONPATH=".").stderr
    drawn = Path("old.svg").read_text()
    assert all(label in drawn for label in ("MFU", "seconds", "Load at step 300: run"))
