"""Teach Chinese BERT six characters that it reads as [UNK]: the names of superheavy elements."""

from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

import sidevocab

BASE = "google-bert/bert-base-chinese"
ELEMENTS = {"𬬻": 104, "𬭊": 105, "𬭳": 106, "𬭛": 107, "𬭶": 108, "𫟼": 110}
SENTENCES = [
    "{name}的原子序数是{number}。",
    "第{number}号元素叫作{name}。",
    "{name}是第{number}号元素，有放射性。",
    "{name}原子核里有{number}个质子。",
    "科学家合成了{number}号元素{name}。",
    "{number}号元素{name}的半衰期很短。",
    "自然界中没有{number}号元素{name}。",
    "{name}在周期表中排第{number}位。",
]
documents = [
    sentence.format(name=name, number=number)
    for sentence in SENTENCES
    for name, number in ELEMENTS.items()
]

model = AutoModelForMaskedLM.from_pretrained(BASE)
tokenizer = AutoTokenizer.from_pretrained(BASE)
pack = sidevocab.build(model, tokenizer, documents, terms=ELEMENTS)

vocab = sidevocab.wrap(model, tokenizer)
vocab.load(pack)
print("Base:", tokenizer.tokenize("𬭊比𬬻重"))
print("Pack:", vocab.tokenizer.tokenize("𬭊比𬬻重"))

fill = pipeline("fill-mask", model=model, tokenizer=vocab.tokenizer)
for guess in fill("我们把第105号元素称为[MASK]。", top_k=3):
    print(f"{guess['score']:.0%} {guess['token_str']}")
