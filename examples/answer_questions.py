"""Ask a small language model for 48 capitals, in an evaluation that survives being killed.

python examples/answer_questions.py evals/capitals    # as many at once, and as often, as you like
aggregator run evals/capitals

It needs `transformers`, and downloads the model (270 MB) on the first run.
"""

import argparse
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from writer import Writer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODING = {"do_sample": False, "max_new_tokens": 12}
CAPITALS = """
    Australia:Canberra Austria:Vienna Belgium:Brussels Bhutan:Thimphu Botswana:Gaborone
    Bulgaria:Sofia Canada:Ottawa Chile:Santiago Croatia:Zagreb Cuba:Havana Denmark:Copenhagen
    Ecuador:Quito Eritrea:Asmara Estonia:Tallinn Fiji:Suva Finland:Helsinki France:Paris
    Ghana:Accra Greece:Athens Hungary:Budapest Iceland:Reykjavik Ireland:Dublin Italy:Rome
    Jamaica:Kingston Japan:Tokyo Kenya:Nairobi Laos:Vientiane Latvia:Riga Malawi:Lilongwe
    Mali:Bamako Mongolia:Ulaanbaatar Morocco:Rabat Namibia:Windhoek Nepal:Kathmandu Nigeria:Abuja
    Norway:Oslo Oman:Muscat Peru:Lima Poland:Warsaw Portugal:Lisbon Rwanda:Kigali Samoa:Apia
    Senegal:Dakar Spain:Madrid Suriname:Paramaribo Tanzania:Dodoma Uruguay:Montevideo Vietnam:Hanoi
"""
PAIRS = [pair.split(":") for pair in CAPITALS.split()]
QUESTIONS = [f"What is the capital of {country}?" for country, _ in PAIRS]
ANSWERS = [f"The capital of {country} is {city}." for country, city in PAIRS]


def load(model_name: str) -> Callable[[str], str]:
    """Returns a function that answers one question. With no padding, batching changes nothing."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)

    def answer(question: str) -> str:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        new_tokens = model.generate(**inputs, **DECODING)[0, inputs["input_ids"].shape[1] :]
        return str(tokenizer.decode(new_tokens, skip_special_tokens=True))

    return answer


def open_writer(root: str, model_name: str) -> Writer:
    return Writer(
        root,
        size=len(QUESTIONS),
        resume={"model": model_name, **DECODING},  # a change of either starts afresh
        commit_seconds=2,  # the most work that a kill loses
        metrics=["exact_match", "token_f1"],
    )


def evaluate(root: str, model_name: str, answer: Callable[[str], str]) -> None:
    with open_writer(root, model_name) as writer:
        for ids in writer.remaining(range(len(QUESTIONS)), batch_size=1):
            pred = [answer(QUESTIONS[i]) for i in ids]
            writer.log(ids, pred=pred, target=[ANSWERS[i] for i in ids])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder")
    arguments = parser.parse_args()
    evaluate(arguments.root, arguments.model, load(arguments.model))
