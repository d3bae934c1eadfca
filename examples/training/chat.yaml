sources: [data/chat.jsonl]
tokenize: {tokenizer: data/model, chat: messages}
pack: {length: 128}
