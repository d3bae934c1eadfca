sources: [data/pairs.jsonl]
tokenize: {tokenizer: data/model, prompt: prompt, chosen: chosen, rejected: rejected}
