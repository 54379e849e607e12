"""Write text with a pretrained GPT-2, on a GPU or the CPU, with no framework.

Each new token is one captured step. It writes the token's keys and values into a cache, attends to
the filled part of that, and picks the next token, all without leaving the device.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import anydnn as dnn

if __package__:
    from examples.gpt2 import GPT2
    from examples.hub import ModelError, read_config, read_file
else:  # a script sees its own folder, not the one above
    from gpt2 import GPT2
    from hub import ModelError, read_config, read_file

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# A config that says otherwise is for a variant that gpt2.py does not compute.
USUAL = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class InputError(Exception):
    """A prompt cannot be used."""


def load(name: str) -> tuple[GPT2, Tokenizer, dict[str, Any]]:
    """Return the model, tokenizer and config of a folder, or of a repository on the hub."""
    config = read_config(name, USUAL)
    tokenizer = read_file(name, "tokenizer.json", lambda path: Tokenizer.from_file(str(path)))
    stored = read_file(name, "model.safetensors", load_file)
    stored = {key.removeprefix("transformer."): array for key, array in stored.items()}
    try:
        model = GPT2(config)
        # GPT-2 stores the weights of its dense layers as (inputs, outputs).
        model.load_state_dict(
            {key: stored[key].T if ".c_" in key else stored[key] for key in model.state_dict()}
        )
    except KeyError as error:
        raise ModelError(f"{name}: not a GPT-2: it has no {error}") from error
    return model, tokenizer, config


def generate(
    model: GPT2,
    prompt: Sequence[int],
    count: int,
    device: str,
    temperature: float = 0,
    seed: int | None = None,
) -> Iterator[int]:
    """Yield the `count` tokens that follow `prompt`. `model` is on `device`."""
    (limit, width), capacity = model.wpe.weight.shape, len(prompt) + count
    if capacity > limit:
        raise InputError(
            f"the prompt's {len(prompt)} tokens and {count} new ones exceed the model's {limit}"
        )
    shape = (2, 1, model.heads, capacity, width // model.heads)
    caches = [dnn.to_device(np.zeros(shape, model.wte.weight.dtype), device) for _ in model.h]
    token, position = (dnn.to_device(np.zeros(1, np.int64), device) for _ in range(2))
    rng = np.random.default_rng(seed)

    def advance(tokens: Any, positions: Any, noise: Any) -> None:
        """Read `tokens`, and leave the next one in `token` and its place in `position`."""
        lengths = dnn.transform(positions[-1:]) + 1  # NumPy's own + could not be captured
        logits = model(tokens[None], positions, caches, lengths=lengths)
        dnn.argmax(logits if noise is None else logits.astype("float32") + noise, axis=1, out=token)
        dnn.transform(lengths, out=position)

    def noise() -> Any:
        """With Gumbel noise added, the largest logit is a sample of their softmax."""
        if not temperature:
            return None
        values = rng.gumbel(0, temperature, model.wte.weight.shape[0])
        return dnn.to_device(values.astype(np.float32), device)

    step = dnn.capture(lambda noise: advance(token, position, noise))
    for index in range(count):
        if index:
            step(noise())
        else:
            whole = np.array(prompt), np.arange(len(prompt))
            advance(*(dnn.to_device(array, device) for array in whole), noise())
        yield int(dnn.to_numpy(token)[0])


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default="Once upon a time, a young scientist", help="how it begins")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--tokens", type=int, default=50, help="the most that are added (default: 50)")
    add("--temperature", type=float, default=0, help="default: 0, the likeliest token each time")
    add("--seed", type=int, help="for the same text at a temperature above 0")
    add("--device", help="cpu, cuda, cuda:1... (default: a GPU if there is one)")
    add("--dtype", choices=DTYPES, default="float32", help="default: float32")
    args = parser.parse_args(argv)
    if not args.prompt:
        parser.error("the prompt is empty")
    if args.prompt.encode(errors="replace").decode() != args.prompt:
        parser.error("the prompt has bytes that are not text in this locale")
    for name in "tokens", "temperature", "seed":
        if not 0 <= (getattr(args, name) or 0) < np.inf:
            parser.error(f"--{name} must be 0 or more; got {getattr(args, name)}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        device = args.device or next((name for name in dnn.devices() if name != "cpu"), "cpu")
        model, tokenizer, config = load(args.model)
        prompt = tokenizer.encode(args.prompt).ids
        model.to(device, dtype=args.dtype)
        tokens = generate(model, prompt, args.tokens, device, args.temperature, args.seed)
        text, stream = args.prompt, DecodeStream(skip_special_tokens=False)
        for token in takewhile(lambda token: token != config.get("eos_token_id"), tokens):
            # A token may end inside a letter, which then waits for the next one.
            print(text + (stream.step(tokenizer, token) or ""), end="", flush=True)
            text = ""
        print(text)
    except (InputError, ModelError, dnn.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a token's letters
    sys.exit(main())
