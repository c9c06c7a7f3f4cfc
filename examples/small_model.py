"""Finds the demos' language model, and makes a tiny one where there is no model hub."""

from pathlib import Path

import huggingface_hub
import torch
import transformers

from examples.answer_questions import MODEL


def find_model(spare_folder: Path, texts: list[str]) -> str:
    """Returns the folder of the real model, or of a tiny one that knows the words of `texts`."""
    try:
        folder = huggingface_hub.snapshot_download(
            MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
    except Exception as error:  # which kind depends on the hub's HTTP client
        print(f"Could not download {MODEL} ({type(error).__name__}).")
        print("Using a tiny local model with random weights, so its answers are nonsense.")
        return make_tiny_model(spare_folder, texts)
    print(f"Using {MODEL}.")
    return str(folder)


def make_tiny_model(folder: Path, texts: list[str]) -> str:
    text = " ".join(texts).replace("?", " ?").replace(".", " .")
    words = ["[UNK]", "[PAD]", *sorted(set(text.split()))]
    folder.mkdir(parents=True)
    (folder / "vocab.txt").write_text("\n".join(words))
    tokenizer = transformers.BertTokenizer.from_pretrained(folder, do_lower_case=False)
    tokenizer.chat_template = "{{ messages[-1]['content'] }}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 32, "n_layer": 2, "n_head": 2}
    # Large weights make each question's answer differ.
    config = transformers.GPT2Config(
        **sizes, initializer_range=1.0, bos_token_id=None, eos_token_id=None
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)
