"""How many tokens a step of vLLM gives with a pack's drafter. It times nothing."""

import argparse
import json

import sidevocab
from sidevocab.serving.vllm import DRAFTING, ENGINE_OPTIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack")
    parser.add_argument("test", help="Held-out documents. Each one's start is a prompt.")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--options", type=json.loads, default={}, help="For vllm.LLM, as JSON.")
    args = parser.parse_args()

    from vllm import LLM, SamplingParams

    from sidevocab.serving.vllm.offline import Packs

    pack = sidevocab.Pack.from_pretrained(args.pack)
    documents = list(sidevocab.read_documents([args.test]))[: args.prompts]
    prompts = [" ".join(document.split()[:24]) for document in documents]
    options = ENGINE_OPTIONS | {"speculative_config": dict(DRAFTING), "disable_log_stats": False}
    llm = LLM(pack.manifest.base.name, **options | args.options)
    packs = Packs(llm)
    packs.load(pack, "pack", exact=True)

    def counted(name: str) -> int:
        return next(m.value for m in llm.get_metrics() if m.name == f"vllm:spec_decode_num_{name}")

    steps = accepted = 0
    for temperature in 0.0, 0.7:
        settings = {"temperature": temperature, "max_tokens": args.tokens}
        params = [SamplingParams(seed=seed, **settings) for seed in range(len(prompts))]
        packs.generate(prompts, "pack", params, use_tqdm=False)
        new_steps, new_accepted = counted("drafts") - steps, counted("accepted_tokens") - accepted
        steps, accepted = steps + new_steps, accepted + new_accepted
        rate = 1 + new_accepted / new_steps
        print(f"Temperature {temperature}: {rate:.2f} tokens a step, over {new_steps} steps")


if __name__ == "__main__":
    main()
