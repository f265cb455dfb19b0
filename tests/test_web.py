"""The web page, in a real browser, against a real server."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from browser import Browser
from media_files import picture, saved

pytest_plugins = ["serving"]

ANSWER = ".assistant > .markdown"
IDLE = "!document.querySelector('[aria-busy=true]')"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if not program:
        pytest.skip("Chromium is missing")
    running = Browser(program, tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.fixture
def page(browser, server):
    """Afterwards: no script failed, the policy blocked nothing, and nothing came from elsewhere."""
    browser.events.clear()
    browser.resize(1280, 800)
    browser.call("Storage.clearDataForOrigin", origin=server.url, storageTypes="local_storage")
    browser.load(server.url)
    yield browser
    browser.load("about:blank")
    assert browser.seen("Runtime.exceptionThrown") == []
    assert [e for e in browser.seen("Log.entryAdded") if e["entry"]["source"] != "network"] == []
    for sent in browser.seen("Network.requestWillBeSent"):
        assert sent["request"]["url"].startswith(("http://127.0.0.1:", "data:"))


def say(page, text, wait=True):
    page.type(text)
    page.press("Enter")
    if wait:
        page.wait_for(IDLE)


def change_settings(page, **values):
    page.click("#open-settings")
    for name, value in values.items():
        page.each(f"[name={name}]", f"n.value = {json.dumps(value)}")
    page.click("#settings button")


def last_request(page):
    requests = [sent["request"] for sent in page.seen("Network.requestWillBeSent")]
    return json.loads([r for r in requests if r["method"] == "POST"][-1]["postData"])


def test_a_conversation_by_keyboard_outlives_a_reload(page):
    page.type("<b>Hi")
    page.press("Enter", shift=True)
    say(page, "there")
    assert not page.shows("details p")
    page.click("summary")
    assert page.shows("details p")
    assert "tokens" in page.texts("footer span")[0]

    page.load()
    assert page.texts(".user") == page.texts(".title") == ["<b>Hi\nthere"]
    assert page.texts(f"details p, {ANSWER}") == ["Let me think.", "The wheel turns slowly."]
    change_settings(page, system="Be brief.", reasoning="off", temperature="0")
    page.each("#prompt", "n.focus()")
    say(page, "More")
    sent = last_request(page)
    assert [m["role"] for m in sent["messages"]] == ["system", "user", "assistant", "user"]
    assert sent["temperature"] == 0
    assert page.each("details", "n.hidden") == [False, True]

    page.click(".assistant:last-child .again")
    page.wait_for(IDLE)
    assert (last_request(page), len(page.texts(ANSWER))) == (sent, 2)


def test_the_history_opens_deletes_and_spares_what_it_cannot_read(page):
    foreign = {"a": "{", "b": '{"version": 2, "messages": [{"content": "later"}]}'}
    for name, item in foreign.items():
        page.run(f"localStorage['headrace.chat.{name}'] = {json.dumps(item)}")
    say(page, "One")
    page.click("#new-chat")
    say(page, "Two")
    assert page.texts(".title") == ["Two", "One"]
    page.click("#chats li:last-child .title")
    assert page.texts(".user") == ["One"]
    page.run("confirm = () => true")
    page.click("#chats li:last-child .delete")
    assert (page.texts(".user"), page.texts(".title")) == ([], ["Two"])
    assert page.run("localStorage.length") == 1 + len(foreign)


def test_a_refusal_is_shown(page):
    say(page, "long " * 1000)
    assert "maximum context length" in page.texts(".failure")[0]


def test_the_key_the_live_view_and_stopping(page, serve, make_model):
    with serve(make_model(), "--api-key", "sluice", "--ctx", 100000) as locked:
        page.load(locked.url)
        page.wait_for("document.querySelector('dialog').open")
        page.type("sluice")
        page.press("Enter")
        page.wait_for("document.querySelector('#status').textContent === 'Idle'")
        assert page.texts("#shape") == ["4 layers of 32"]
        assert sum(map(int, page.texts("#tiers span")[:3])) == 4 * 32
        pixels = "n.getContext('2d').getImageData(0, 0, 1, 1).data.slice(0, 3).join(', ')"
        assert page.each(".ram", "getComputedStyle(n).backgroundColor") == [
            f"rgb({page.each('#map', pixels)[0]})"
        ]

        page.each("#prompt", "n.focus()")
        say(page, "Count", wait=False)
        page.wait_for(f"document.querySelector('{ANSWER}').textContent")
        page.press("Escape")
        page.wait_for(IDLE)
        assert (page.texts("footer span"), page.shows("#send")) == (["Stopped"], True)
        page.wait_for("document.querySelector('#decode').textContent > 0")
        page.wait_for("document.querySelector('#status').textContent === 'Idle'")


def test_a_phone_shows_one_pane_and_the_theme_can_be_chosen(page):
    page.resize(360, 700, phone=True)
    say(page, "w" * 300)
    for pane in ("history", "engine", "chat"):
        page.click(f"[data-show={pane}]")
        assert page.each("aside, main", "n.checkVisibility() && n.id").count(False) == 2
        assert page.shows(f"#{pane}")
        assert not any(page.each("html, header, aside, #scroller", "n.scrollWidth > 360"))

    def paper():
        return page.each("body", "getComputedStyle(n).backgroundColor")

    page.prefer("dark")
    dark = paper()
    page.prefer("light")
    assert paper() != dark
    change_settings(page, theme="dark")
    assert paper() == dark


LINK = '<a href="{}" target="_blank" rel="noopener noreferrer">{}</a>'
MARKDOWN = {
    "*a* **b *c* d** ***e*** ~~f~~ _g_": "<p><em>a</em> <strong>b <em>c</em> d</strong> "
    "<strong><em>e</em></strong> <del>f</del> <em>g</em></p>",
    r"snake_case_name 2 * 3 * 4 \*a\* `*b*` ``c`d``": "<p>snake_case_name 2 * 3 * 4 *a* "
    "<code>*b*</code> <code>c`d</code></p>",
    "# A\nb\n\n---\n> c\n> > d": "<h3>A</h3><p>b</p><hr>"
    "<blockquote><p>c</p><blockquote><p>d</p></blockquote></blockquote>",
    "3. a\n   - b\n\n4. c\n- d": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><ul><li><p>d</p></li></ul>",
    "| a | b |\n|---|--:|\n| 1 | \\| |": '<table><tr><th class="left">a</th><th class="right">b'
    '</th></tr><tr><td class="left">1</td><td class="right">|</td></tr></table>',
    "```c\n  *p < 1;\n\n# open": '<figure><figcaption class="faint"><span>c</span><button>Copy'
    "</button></figcaption><pre><code>  *p &lt; 1;\n\n# open</code></pre></figure>",
    "<img src=a onerror=b()>&amp;": "<p>&lt;img src=a onerror=b()&gt;&amp;amp;</p>",
    "[a](javascript:b()) [c](data:text/html,d) [e](//f)": "<p><span>a</span> <span>c</span> "
    "<span>e</span></p>",
    "![a](https://example.com/b.png)": f"<p>{LINK.format('https://example.com/b.png', 'a')}</p>",
    "(http://example.com/a_b).": f"<p>({LINK.format(*['http://example.com/a_b'] * 2)}).</p>",
}


def render(page, text):
    return page.run(
        f"""import('./markdown.js').then(({{ markdown }}) =>
            markdown({text}).map((node) => node.outerHTML).join(''))"""
    ).replace(' dir="auto"', "")


def test_markdown_becomes_nodes_and_markup_stays_text(page):
    assert {text: render(page, json.dumps(text)) for text in MARKDOWN} == MARKDOWN


def test_markdown_without_end_loses_no_text(page):
    for unit in ("> ", "- ", "*a ", "[", "`a``", "_a ", "|"):
        assert "end" in render(page, f"{json.dumps(unit)}.repeat(5000) + 'end'")


def hand_over(page, how, name, kind, data):
    """Pastes or drops a file."""
    page.run(f"""{{
        const text = atob("{base64.b64encode(data).decode()}");
        const bytes = Uint8Array.from(text, letter => letter.charCodeAt(0));
        const files = new DataTransfer();
        files.items.add(new File([bytes], "{name}", {{type: "{kind}"}}));
        const options = {{clipboardData: files, dataTransfer: files, bubbles: true}};
        const Kind = "{how}" === "paste" ? ClipboardEvent : DragEvent;
        document.querySelector("#prompt").dispatchEvent(new Kind("{how}", options));
    }}""")
    page.wait_for(IDLE)


def test_a_model_of_text_refuses_a_picture_at_once(page):
    hand_over(page, "paste", "a.png", "image/png", saved(picture(9, 9)))
    assert "a.png: the model cannot take" in page.texts("#notice")[0]
    assert not page.shows("#attach, #record, #tray li")


def test_pasted_dropped_and_recorded_media_outlive_a_reload(page, serve):
    model = Path(__file__).parent / "fixtures/towers/small/hf"
    with serve(model, "--image-tokens", 70) as seeing:
        page.load(seeing.url)
        change_settings(page, limit="4")
        hand_over(page, "drop", "a.heic", "", b"\0\0\0\x18ftypheic")
        assert "a.heic: HEIC is not supported" in page.texts("#notice")[0]
        hand_over(page, "paste", "unwanted.png", "image/png", saved(picture(9, 9)))
        page.click("#tray button")
        hand_over(page, "paste", "a.png", "image/png", saved(picture(90, 60)))
        hand_over(page, "drop", "b.bmp", "image/bmp", saved(picture(40, 70), "BMP"))
        page.wait_for("document.querySelector('#record').checkVisibility()")
        page.click("#record")
        page.wait_for("document.querySelector('#record[aria-pressed=true]')")
        page.run("new Promise(done => setTimeout(done, 600))")
        page.click("#record")
        page.wait_for("document.querySelector('#tray audio')")
        page.each("#prompt", "n.focus()")
        say(page, "What?")
        assert page.texts(".failure") == [""] and not page.shows("#tray li")

        page.load()
        page.wait_for("document.querySelector('.user audio')?.duration > 0.01")
        page.wait_for("[...document.querySelectorAll('.user img')].every(n => n.naturalWidth)")
        assert page.each(".user img", "n.naturalWidth") == [90, 40]
        say(page, "And?")
        assert page.texts(".failure") == ["", ""]
        assert seeing.ask("/state")["tokens"]["cached"] > 2 * 60
        assert b"\nheadrace_media_encoded_total 3\n" in seeing.send("/metrics").body
        page.load("about:blank")
