import json
import subprocess
import sys

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer

import anydnn as dnn
from examples import generate

transformers = pytest.importorskip("transformers")

PROMPTS = ["In a shocking finding, scientists discovered a herd of unicorns", "Größe 🙂"]
TINY = {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 80, "vocab_size": 256}


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    for _ in range(count):  # with no cache, and past any token that ends a text
        with torch.no_grad():
            logits = model(tokens, use_cache=False, logits_to_keep=1).logits
        tokens = torch.cat([tokens, logits.argmax(-1)], 1)
    return tokens[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny GPT-2 with random weights and a token for each byte, as transformers saves one."""
    path = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    config = transformers.GPT2Config(**TINY, bos_token_id=None, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.3 if parameter.ndim > 1 else 0.05)
    model.save_pretrained(path)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], vocab_size=256, show_progress=False)
    tokenizer.save(str(path / "tokenizer.json"))
    return path


@pytest.fixture
def run(folder, capsys):
    def run(*args):
        capsys.readouterr()
        try:
            status = generate.main(["--model", str(folder), "--device", "cpu", *map(str, args)])
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.cpu
def test_the_pretrained_model_picks_the_tokens_that_transformers_does():
    name = generate.parse([]).model
    try:
        model, tokenizer, _ = generate.load(name)
    except generate.ModelError as error:
        if not isinstance(error.__cause__, ConnectionError):
            raise
        pytest.skip(str(error))
    prompt = tokenizer.encode(PROMPTS[0]).ids
    theirs = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=50)
    assert prompt + list(generate.generate(model, prompt, 50, "cpu")) == expected[0].tolist()


@pytest.mark.parametrize("prompt", [[7], list(range(40, 69))], ids=len)
def test_a_folder_gives_the_tokens_that_transformers_does(folder, prompt, device):
    model, *_ = generate.load(str(folder))
    expected = greedy(transformers.GPT2LMHeadModel.from_pretrained(folder), prompt, 50)
    assert list(generate.generate(model.to(device), prompt, 50, device)) == expected
    assert len(set(expected)) > 10


def test_later_tokens_plan_nothing(folder, device):
    tokens = generate.generate(generate.load(str(folder))[0].to(device), [7], 50, device)
    next(tokens), next(tokens)
    before = dnn.cache.info()
    assert len(list(tokens)) == 48
    assert dnn.cache.info() == before


@pytest.mark.cpu
def test_the_text_follows_the_prompt_and_a_seed_repeats_it(run):
    sampled = [run(PROMPTS[1], "--temperature", 1, "--seed", seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert all(status == 0 and out.startswith(PROMPTS[1]) for status, out, _ in sampled)
    assert run(PROMPTS[1], "--tokens", 0) == (0, PROMPTS[1] + "\n", "")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([""], "the prompt is empty"),
        (["\udcff"], "not text"),
        (["x" * 31], "31 tokens and 50 new ones exceed the model's 80"),
        (["x", "--model", "./absent"], "./absent: no such folder"),
        (["x", "--tokens", "-1"], "--tokens must be 0 or more"),
        (["x", "--temperature", "nan"], "--temperature must be 0 or more"),
        (["x", "--device", "tpu"], "tpu"),
    ],
)
def test_bad_arguments_are_named(run, args, message):
    status, out, err = run(*args)
    assert (bool(status), out) == (True, "")
    assert message in err


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "bert"}, "its model_type is 'bert'"),
        ("config.json", {"n_layer": 3}, "it has no 'h.2."),
        ("config.json", {"n_embd": 24}, "wte.weight"),
        ("tokenizer.json", None, "cannot read tokenizer.json"),
        ("model.safetensors", None, "cannot read model.safetensors"),
    ],
)
def test_a_folder_that_is_no_gpt2_is_refused(run, folder, tmp_path, file, changes, message):
    for path in folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    spoilt = json.loads((folder / file).read_text()) | changes if changes else "cut short"
    (tmp_path / file).write_text(json.dumps(spoilt))
    status, _, err = run("x", "--model", tmp_path)
    assert status == 1
    assert message in err


@pytest.mark.cpu
def test_the_script_imports_no_framework(folder):
    command = [sys.executable, "-X", "importtime", generate.__file__, "x", "--model", folder]
    done = subprocess.run([*command, "--device", "cpu"], capture_output=True, check=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "anydnn" in imported
    assert not imported & {"torch", "transformers", "jax"}
