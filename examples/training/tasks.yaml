mix: {temperature: 2}
splits: {train: 85, validation: 15}
split_by: content
sources:
  - name: sums
    path: data/sums.jsonl
    template: {input: "add: {a} and {b}", target: "{sum}"}
    columns: [input, target]
  - name: words
    path: data/words.jsonl
    template: {input: "reverse: {word}", target: "{backwards}"}
    columns: [input, target]
