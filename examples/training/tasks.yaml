mix: {temperature: 2}
splits: "85,15"
sources:
  - name: sums
    path: data/sums.jsonl
    template: {input: "add: {a} and {b}", target: "{sum}"}
    columns: [input, target]
  - name: words
    path: data/words.jsonl
    template: {input: "reverse: {word}", target: "{backwards}"}
    columns: [input, target]
